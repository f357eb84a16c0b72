import torch
from hypothesis import given
from hypothesis import strategies as st

from workbench.kernels.logp import workspace
from workbench.kernels.logp.checks import checked

MIB = 1 << 20


def problem(rows, depth, vocab, budget=None, entropy=False):
    hidden, weight = (
        torch.empty(n, depth, dtype=torch.bfloat16, device="meta", requires_grad=True) for n in (rows, vocab)
    )
    target = torch.empty(rows, dtype=torch.int64, device="meta")
    return checked(hidden, (weight, None), target, 1.0, None, -100, entropy, None, budget, "triton")


def kept(p):
    return workspace.kept_matrix(p, p.x.new_empty(workspace.kept_elements(p)))


@given(
    st.integers(1, 1 << 20),
    st.sampled_from([64, 2048, 8192]),
    st.integers(1, 300_000),
    st.integers(128, 8192),
    st.booleans(),
)
def test_what_is_kept_and_a_block_fit_the_budget(rows, depth, vocab, mib, entropy):
    p = problem(rows, depth, vocab, mib * MIB, entropy)
    held, done = kept(p), 0 if entropy else kept(p).shape[1]
    used = held.nbytes
    if done < vocab:
        height, width = workspace.backward_block(p, rows, vocab - done, held.nbytes)
        used += 2 * height * min(width, vocab - done) + (4 * width * depth if height < rows else 0)
    assert used <= mib * MIB


def test_two_bytes_a_logit_keep_everything_and_the_default_nothing():
    assert kept(problem(4096, 2048, 50_257, 2 * 4096 * 50_257)).shape == (4096, 50_257)
    assert kept(problem(4096, 2048, 131_072)).shape == (4096, 0)


def test_the_default_leaves_room_for_the_hidden_gradients_sums():
    height, width = workspace.backward_block(problem(16_384, 2048, 151_936), 16_384, 151_936, 0)
    assert height == 16_384 and 2 * height * width + 4 * height * 2048 <= 500 * MIB
