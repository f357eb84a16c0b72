# From the root of the checkout: conda env create -f environment.yml
# pyproject.toml lists the dependencies. For ROCm, use `make install`, which picks the matching torch.
name: kernel-workbench
channels:
  - conda-forge
dependencies:
  - python>=3.11,<3.14
  - pip
  - pip:
      - -e .[dev]
