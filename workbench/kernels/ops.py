"""Custom ops, for traced calls. `torch.library.custom_op` wraps each in Python that outlasts a small kernel."""

from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]
_LIBRARIES: dict[str, torch.library.Library] = {}  # an op lives as long as its library


def define(
    name: str,
    schema: str,
    real: Function,
    fake: Function,
    backward: Function | None = None,
    setup: Function | None = None,
) -> Any:
    """The last two go to `torch.library.register_autograd`. An op without them is for calls under `torch.no_grad`."""
    if name in _LIBRARIES:  # its module is being reloaded
        _LIBRARIES[name]._destroy()
    library = _LIBRARIES[name] = torch.library.Library("workbench", "FRAGMENT")
    library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    library.impl(name, real, "CompositeExplicitAutograd")
    op = getattr(torch.ops.workbench, name).default
    torch.library.register_fake(op, fake, lib=library)
    if backward is not None:
        torch.library.register_autograd(op, backward, setup_context=setup, lib=library)
    return op
