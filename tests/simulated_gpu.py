"""A pretend CUDA device that really computes, on the CPU.

A tensor is "on the GPU" when its storage carries a tag. `_Functions` reports that device, carries
out moves, and refuses what CUDA refuses. `_Kernels` tags results, and counts kernels, host waits
and live bytes. None of this says anything about speed, races between streams, NCCL, or rounding
other than TF32's.

    with SimulatedGpu(capacity=2**28) as gpu:
        torchlogit.fit(x, y, device="cuda")
    print(gpu.peak, gpu.uploaded, gpu.waits.most_common())
"""

import sys
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# Functions that take tensors from different devices on a real GPU too.
_ANY_DEVICES = {
    *("view_as", "expand_as", "reshape_as", "is_same_size", "backward", "grad"),
    *("__set__", "_has_compatible_shallow_copy_type"),
}
# Most others take a CPU scalar beside GPU tensors, but not these.
_NO_CPU_SCALARS = {"stack", "cat", "dot", "equal", "addcmul", "addcmul_", "searchsorted"}
# Kernels whose result, or its size, the host must wait for.
_WAITING = {
    *("_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "_linalg_check_errors", "_linalg_eigh", "cholesky_inverse"),
}
_NO_KERNEL = ("empty", "new_empty", "_local", "lift", "_unsafe_view", "_record", "_sparse_comp")
_PRODUCTS = ("mm", "bmm", "mv", "addmm", "addmm_", "baddbmm")
_TF32_BITS = -(2**13)
_MIB = 2**20


class SimulatedGpu:
    """Two CUDA devices that share `capacity` bytes, of which the allocator holds `cached` idle."""

    def __init__(self, capacity=2**40, cached=0):
        self.capacity, self.cached = capacity, cached
        self.current = 0  # as `torch.cuda.current_device` gives it
        self.target = None  # the device of the results being made; None is the CPU
        self.live = 0
        self.reset()

    def reset(self):
        """Start the counts again."""
        self.peak = self.live
        self.uploaded = self.downloaded = self.pinned = self.kernels = self.emptied_caches = 0
        self.waits = Counter()  # by cause, and by the line of torchlogit that waited
        self.flops = Counter()  # of dense products, by dtype, and again under "tf32"

    def __enter__(self):
        for module in ("lightning", "torch._dynamo"):  # which must load under the real torch.cuda
            import_module(module)

        self._patches = ExitStack()
        self._patches.enter_context(mock.patch.multiple(torch.cuda, **self._cuda_functions()))
        self._patches.enter_context(_Functions(self))
        self._patches.enter_context(_Kernels(self))
        return self

    def __exit__(self, *error):
        return self._patches.__exit__(*error)

    def wait(self, cause):
        frame = sys._getframe()
        while frame and "/torchlogit/" not in frame.f_code.co_filename:
            frame = frame.f_back
        file = frame.f_code.co_filename.rpartition("/torchlogit/")[2] if frame else "elsewhere"
        self.waits[f"{cause} {file}:{frame.f_lineno if frame else 0}"] += 1

    def place(self, tensor, device):
        """Tag a new tensor as on `device`, and count its memory until it is freed."""
        for storage in _storages(tensor):
            if getattr(storage, "gpu", None) is not None or storage.device.type != "cpu":
                continue
            size = storage.nbytes()
            if self.live + size > self.capacity:
                raise torch.OutOfMemoryError(
                    f"CUDA out of memory (simulated): {size / _MIB:.0f} MiB more, beside "
                    f"{self.live / _MIB:.0f} of {self.capacity / _MIB:.0f}"
                )
            storage.gpu = device
            self.live += size
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._free, size)
        return tensor

    def move(self, tensor, device, dtype=None, *, copy=False, non_blocking=False):
        dtype = dtype or tensor.dtype
        if _device_of(tensor) == device:
            with self.making_on(device):
                return tensor.to(dtype=dtype, copy=copy)
        with self.making_on(None):
            moved = tensor.to(dtype=dtype, copy=True)
        size = sum(storage.nbytes() for storage in _storages(moved))
        self.transfer(size, device, blocking=not non_blocking)
        return moved if device is None else self.place(moved, device)

    def transfer(self, size, device, *, blocking):
        if device is None:
            self.downloaded += size
        else:
            self.uploaded += size
        if blocking:
            self.wait("download" if device is None else "upload")

    def index_of(self, device):
        """None for the CPU."""
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return None
        return self.current if device.index is None else device.index

    @contextmanager
    def making_on(self, device):
        outer, self.target = self.target, device
        try:
            yield
        finally:
            self.target = outer

    def _free(self, size):
        self.live -= size

    def _cuda_functions(self):
        def set_device(device):
            self.current = self.index_of(device)

        @contextmanager
        def on_device(device):
            outer = self.current
            set_device(device)
            try:
                yield
            finally:
                self.current = outer

        def empty_cache():
            self.emptied_caches += 1

        def idle():
            return min(self.cached, self.capacity - self.live)

        def nothing(*arguments, **keywords):
            pass

        return {
            "is_available": lambda: True,
            "device_count": lambda: 2,
            "current_device": lambda: self.current,
            "set_device": set_device,
            "mem_get_info": lambda device=None: (self.capacity - self.live - idle(), self.capacity),
            "memory_allocated": lambda device=None: self.live,
            "memory_reserved": lambda device=None: self.live + idle(),
            "empty_cache": empty_cache,
            "device": on_device,
            "synchronize": nothing,
            "get_device_capability": lambda device=None: (9, 0),
            "get_device_name": lambda device=None: "a simulated GPU",
            "get_rng_state_all": list,
            "set_rng_state_all": nothing,
            "is_bf16_supported": lambda *arguments, **keywords: True,
            "is_current_stream_capturing": lambda: False,
        }


class _Functions(TorchFunctionMode):
    """Sees each call as the user wrote it. `_on_NAME` handles the function of that name."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name = getattr(function, "__name__", "").strip("_")
        handle = getattr(self, f"_on_{name}", self._on_any_other)
        return handle(function, *arguments, **keywords or {})

    def _on_get(self, function, tensor, *arguments):
        attribute, device = getattr(function.__self__, "__name__", ""), _device_of(tensor)
        if device is None or attribute not in ("device", "is_cuda", "is_cpu"):
            return function(tensor, *arguments)
        return torch.device("cuda", device) if attribute == "device" else attribute == "is_cuda"

    def _on_parse_to(self, function, *arguments, **keywords):
        return function(*arguments, **keywords)

    def _on_numpy(self, function, tensor, *arguments, **keywords):
        if _device_of(tensor) is not None:
            raise TypeError("can't convert a cuda tensor to numpy. Use Tensor.cpu() first.")
        return function(tensor, *arguments, **keywords)

    _on_array = _on_numpy

    def _on_tolist(self, function, tensor):
        if _device_of(tensor) is not None:
            self.gpu.wait("tolist")
        return function(tensor)

    def _on_pin_memory(self, function, tensor):
        if _device_of(tensor) is not None:
            raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
        self.gpu.pinned += tensor.nbytes
        return tensor.clone()

    def _on_cpu(self, function, tensor):
        return self.gpu.move(tensor, None)

    def _on_cuda(self, function, tensor):
        return self.gpu.move(tensor, self.gpu.current)

    def _on_to(self, function, tensor, *arguments, copy=False, **keywords):
        if arguments and isinstance(like := arguments[0], Tensor):
            return self.gpu.move(tensor, _device_of(like), like.dtype, copy=copy)
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **keywords)
        if device is not None and device.type == "meta":
            return tensor.to("meta")
        index = _device_of(tensor) if device is None else self.gpu.index_of(device)
        return self.gpu.move(tensor, index, dtype, copy=copy, non_blocking=non_blocking)

    def _on_tensor(self, function, values, *arguments, device=None, **keywords):
        if isinstance(values, Tensor):
            index = _device_of(values) if device is None else self.gpu.index_of(device)
            return self.gpu.move(values, index, keywords.get("dtype"))
        with self.gpu.making_on(None):
            made = function(values, *arguments, **keywords)
        return self.gpu.move(made, None if device is None else self.gpu.index_of(device))

    _on_as_tensor = _on_asarray = _on_tensor

    def _on_new_tensor(self, function, tensor, *arguments, **keywords):
        with self.gpu.making_on(None):
            made = function(tensor, *arguments, **keywords)
        return self.gpu.move(made, _device_of(tensor))

    def _on_getitem(self, function, tensor, index):
        _check_index(tensor, index)
        with self.gpu.making_on(_device_of(tensor)):
            return function(tensor, index)

    def _on_setitem(self, function, tensor, index, values):
        _check_index(tensor, index)
        device = _device_of(tensor)
        if isinstance(values, Tensor) and _device_of(values) != device:
            if values.ndim and any(each.ndim for each in _tensors(index)):
                raise RuntimeError("Expected all tensors to be on the same device (index_put)")
            self.gpu.transfer(values.nbytes, device, blocking=True)
        with self.gpu.making_on(device):
            return function(tensor, index, values)

    def _on_copy(self, function, tensor, source, non_blocking=False):
        device = _device_of(tensor)
        if isinstance(source, Tensor) and _device_of(source) != device:
            self.gpu.transfer(source.nbytes, device, blocking=not non_blocking)
        with self.gpu.making_on(device):
            return function(tensor, source)

    def _on_bincount(self, function, values, weights=None, minlength=0):
        on_gpu = _device_of(values) is not None
        if on_gpu and weights is not None and _must_be_deterministic():
            raise RuntimeError("_bincount_cuda does not have a deterministic implementation")
        return self._on_any_other(function, values, weights, minlength)

    def _on_kthvalue(self, function, values, *arguments, **keywords):
        """Which of equal values gives the index is left to chance."""
        has_index = arguments or "dim" in keywords
        if _device_of(values) is not None and has_index and _must_be_deterministic():
            raise RuntimeError(f"{function.__name__} does not have a deterministic implementation")
        return self._on_any_other(function, values, *arguments, **keywords)

    _on_median = _on_nanmedian = _on_kthvalue

    def _on_any_other(self, function, /, *arguments, **keywords):
        name, given = getattr(function, "__name__", ""), list(_tensors((arguments, keywords)))
        if keywords.pop("pin_memory", False):
            made = function(*arguments, **keywords)
            self.gpu.pinned += made.nbytes
            return made
        device = next((at for at in map(_device_of, given) if at is not None), None)
        if keywords.get("device") is not None:
            device = self.gpu.index_of(keywords["device"])
            if device is not None:
                keywords["device"] = "cpu"
                if keywords.get("generator") is not None:
                    raise RuntimeError(
                        "Expected a 'cuda' device type for generator but found 'cpu'"
                    )
        elif device is not None and name not in _ANY_DEVICES:
            _check_together(name, given, device)
            if name in ("_fused_adam_", "_fused_sgd_"):
                _check_layouts(*arguments[:2])
        with self.gpu.making_on(device):
            return function(*arguments, **keywords)


class _Kernels(TorchDispatchMode):
    """Sees each operation that would be a kernel, those of backward passes too."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        with torch._C.DisableTorchFunction():
            if self.gpu.target is not None and _is_composite(operation):
                with (
                    self
                ):  # inference mode hands over `item` and `linear` whole, hiding their parts
                    return operation.decompose(*arguments, **keywords)
            result = operation(*self._rounded(operation, arguments), **keywords)
            if self.gpu.target is not None:
                name, given = _name_of(operation), [*_tensors(arguments)]
                self._count(name, operation, arguments, keywords, given)
                old = {id(storage) for each in given for storage in _storages(each)}
                for each in _tensors(result):
                    if name.startswith("lift") or id(_storages(each)[0]) not in old:
                        self.gpu.place(each, self.gpu.target)
            return result

    def _rounded(self, operation, arguments):
        """With TF32 on, a dense product sees only ten bits of each float32 factor's fraction."""
        is_product = _name_of(operation) in _PRODUCTS
        if self.gpu.target is None or not is_product:
            return arguments
        *others, left, right = arguments
        plain = left.layout == torch.strided and left.dtype == torch.float32
        if not plain or torch.backends.cuda.matmul.fp32_precision != "tf32":
            return arguments
        rounded = (each.contiguous().view(torch.int32) & _TF32_BITS for each in (left, right))
        return *others, *(each.view(torch.float32) for each in rounded)

    def _count(self, name, operation, arguments, keywords, given):
        by_mask = name in ("index", "index_put_") and any(
            index.dtype == torch.bool for index in _tensors(arguments[1])
        )
        unsized = name == "repeat_interleave" and keywords.get("output_size") is None
        if name in _WAITING or by_mask or unsized:
            self.gpu.wait(name)
        if not operation.is_view and not name.startswith(_NO_KERNEL):
            self.gpu.kernels += 1
        if name in _PRODUCTS and (left := given[-2]).layout == torch.strided:
            right = given[-1]
            flops = 2 * left.numel() * (right.shape[-1] if right.ndim > 1 else 1)
            self.gpu.flops[right.dtype] += flops
            if right.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
                self.gpu.flops["tf32"] += flops


@cache
def _is_composite(operation):
    return operation._can_decompose()


@cache
def _name_of(operation):
    return operation._schema.name.removeprefix("aten::")


def _must_be_deterministic():
    return torch.are_deterministic_algorithms_enabled()


def _tensors(values):
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for each in values:
            yield from _tensors(each)
    elif isinstance(values, dict):
        yield from _tensors(list(values.values()))


def _storages(tensor):
    """The first holds the values."""
    with torch._C.DisableTorchFunction():
        if tensor.layout == torch.strided:
            return [tensor.untyped_storage()]
        with torch._C._DisableTorchDispatch():
            if tensor.layout == torch.sparse_csr:
                parts = [tensor.values(), tensor.col_indices(), tensor.crow_indices()]
            else:
                parts = [tensor._values(), tensor._indices()]
        return [part.untyped_storage() for part in parts]


def _device_of(tensor):
    """The index of its GPU, or None."""
    return getattr(_storages(tensor)[0], "gpu", None) if isinstance(tensor, Tensor) else None


def _check_index(tensor, index):
    on_gpu = any(_device_of(each) is not None and each.ndim for each in _tensors(index))
    if on_gpu and _device_of(tensor) is None:
        raise RuntimeError("indices should be on the cpu, or on the device of the indexed tensor")


def _check_together(name, given, device):
    in_place = name.endswith("_") and not name.endswith("__")
    for tensor in given:
        other = _device_of(tensor)
        is_cpu_scalar = other is None and not tensor.ndim
        excused = is_cpu_scalar and name not in _NO_CPU_SCALARS
        if other != device and (not excused or (in_place and tensor is given[0])):
            found = "cpu" if other is None else f"cuda:{other}"
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found cuda:{device} and "
                f"{found} in {name}"
            )


def _check_layouts(parameters, gradients):
    for parameter, gradient in zip(parameters, gradients, strict=True):
        strides = zip(parameter.shape, parameter.stride(), gradient.stride(), strict=True)
        if any(size > 1 and ours != theirs for size, ours, theirs in strides):
            raise RuntimeError("params and grads must have the same layout")
