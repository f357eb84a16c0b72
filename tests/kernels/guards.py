"""New memory that holds NaN, between bands that must stay as they are."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

BAND, NAN = 4096, 0xFF  # bytes. These are NaN in every float type, and -1 in integers
aten = torch.ops.aten
ALLOCATORS = aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided


class Guarded(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device, self.bands = device, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensor = function(*args, **kwargs or {})
        if function.overloadpacket not in ALLOCATORS or tensor.device.type != self.device:
            return tensor
        whole = tensor.new_full((tensor.untyped_storage().nbytes() + 2 * BAND,), NAN, dtype=torch.uint8)
        self.bands += whole[:BAND], whole[-BAND:]
        return tensor.set_(whole.untyped_storage()[BAND:-BAND], 0, tensor.shape, tensor.stride())

    def copies(self, inputs):
        """With their strides, so that the gaps of a view hold NaN too."""

        def copy(x):
            return x.new_empty_strided(x.shape, x.stride()).copy_(x.detach()).requires_grad_(x.requires_grad)

        return tree_map_only(torch.Tensor, copy, inputs)

    def touched(self):
        """A tensor, so that the device is not waited for."""
        return (torch.cat(self.bands) != NAN).any()
