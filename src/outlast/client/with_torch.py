"""PyTorch's tensors, DTensor shards, modules and generators."""

import itertools
import sys
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from outlast.client.decode import Decoder
from outlast.client.encode import Encoder, copy_memory
from outlast.client.frameworks import Build, require_same, require_tag, then
from outlast.client.overlaps import Target
from outlast.errors import CheckpointError

STAGE = 32 << 20
"""The size of each of the two pinned buffers that device tensors pass through."""


def has_identity(value: Any) -> bool:
    return isinstance(value, torch.Tensor | torch.Generator)


def encode(encoder: Encoder, value: Any, path: str, depth: int) -> list[Any] | None:
    if isinstance(value, torch.Generator):
        return ["torch_generator", _encode_tensor(encoder, value.get_state(), path), value.device.type]
    if isinstance(value, torch.dtype | torch.device):
        return [f"torch_{type(value).__name__}", str(value).removeprefix("torch.")]
    if not _is_dtensor(value):
        return _encode_tensor(encoder, value, path) if isinstance(value, torch.Tensor) else None
    if encoder.replicated and not all(each.is_replicate() for each in value.placements):
        raise CheckpointError(f"{path} is sharded, so it cannot be among the replicated keys")
    return ["dtensor", _encode_tensor(encoder, value.detach().to_local(), path), _layout(value)]


def into(decoder: Decoder, template: Any, node: Any, path: str) -> Build | None:
    if isinstance(template, torch.nn.Module):
        require_tag(template, node, path, "object")
        return _into_module(decoder, template, node[1], path)
    if isinstance(template, torch.Generator):
        require_tag(template, node, path, "torch_generator")
        return then(fresh(decoder, node[1]), template.set_state, template)
    if not isinstance(template, torch.Tensor):
        return None
    if torch.nn.parameter.is_lazy(template):
        return decoder.fresh(node)
    target, whole_node = template.detach(), node
    if _is_dtensor(template):
        require_tag(template, node, path, "dtensor")
        require_same("the sharding", _layout(template), node[2], path)
        target, node = target.to_local(), node[1]
    require_tag(template, node, path, "tensor")
    require_same("shape", tuple(target.shape), tuple(node[3]), path)
    require_same("dtype", target.dtype, _dtype(node[2]), path)
    expanded = any(stride == 0 and size > 1 for stride, size in zip(target.stride(), target.shape, strict=True))
    if expanded or target.is_meta:
        return fresh(decoder, node)
    saved, start = _view(decoder, node), target.data_ptr()
    reach = sum((size - 1) * stride for size, stride in zip(target.shape, target.stride(), strict=True)) + 1
    end = start + reach * target.element_size() if target.numel() else start
    place = Target(
        start, end, lambda: _copy_in(target, saved), lambda: torch.equal(_bytes(target).cpu(), _bytes(saved))
    )
    return lambda: template if decoder.written.write(place) else decoder.fresh(whole_node)()


def fresh(decoder: Decoder, node: Any) -> Build:
    if node[0] == "torch_dtype":
        return lambda: _dtype(node[1])
    if node[0] == "torch_device":
        return lambda: torch.device(node[1])
    if node[0] == "torch_generator":
        return lambda: torch.Generator(node[2]).set_state(fresh(decoder, node[1])())
    if node[0] == "dtensor":
        return _fresh_dtensor(decoder, node)

    def build() -> Any:
        # Tied tensors were stored once, and come back as one.
        if (key := ("tensor", node[1], node[2], *node[3])) not in decoder.memo or 0 in node[3]:
            available = node[4] != "cpu" and torch.get_device_module(node[4]).is_available()
            decoder.memo[key] = _view(decoder, node).to(node[4] if available else "cpu", copy=True)
        return decoder.memo[key]

    return build


def _encode_tensor(encoder: Encoder, tensor: Any, path: str) -> list[Any]:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not torch.nn.parameter.is_lazy(tensor)
    if not plain or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        raise CheckpointError(f"cannot save {path}: only dense tensors that hold data, and DTensors, are supported")
    tensor = tensor.detach()
    identity = (
        tensor.device,
        tensor.data_ptr(),
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
        tensor.is_conj(),
        tensor.is_neg(),
    )
    offset = encoder.store(tensor.numel() * tensor.element_size(), partial(_copy_out, tensor), identity)
    return [
        "tensor",
        offset,
        str(tensor.dtype).removeprefix("torch."),
        list(tensor.shape),
        tensor.device.type,
        tensor.element_size(),
    ]


def _copy_out(tensor: Any, target: memoryview) -> None:
    raw = np.frombuffer(target, np.uint8)
    if tensor.is_cuda:
        with torch.cuda.device(tensor.device):
            copy_through(tensor, torch.from_numpy(raw), [(buffer, torch.cuda.Event()) for buffer in _pinned()])
    elif _is_flat_memory(tensor):
        # A plain memcpy is faster than PyTorch's element-wise copy.
        copy_memory(raw, _bytes(tensor).numpy())
    else:
        torch.from_numpy(raw).view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _copy_in(target: Any, saved: Any) -> None:
    if _is_flat_memory(target) and target.numel():
        copy_memory(_bytes(target).numpy(), _bytes(saved).numpy())
    else:
        target.copy_(saved)


def _is_flat_memory(tensor: Any) -> bool:
    return bool(tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()))


def _bytes(tensor: Any) -> Any:
    """A view where the tensor is flat memory, and else a copy."""
    return tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def copy_through(tensor: Any, target: Any, stages: list[tuple[Any, Any]]) -> None:
    """While the device fills one buffer, the host empties the other. Each comes with an event to wait on."""
    source = _bytes(tensor)
    size, arriving = len(stages[0][0]), None
    for start, (buffer, filled) in zip([*range(0, len(source), size), None], itertools.cycle(stages)):
        if start is not None:
            part = source[start : start + size]
            buffer[: len(part)].copy_(part, non_blocking=True)
            filled.record()
        if arriving:
            destination, staged, event = arriving
            event.synchronize()
            destination.copy_(staged[: len(destination)])
        arriving = (target[start : start + size], buffer, filled) if start is not None else None


@cache
def _pinned() -> list[Any]:
    return [torch.empty(STAGE, dtype=torch.uint8, pin_memory=True) for _ in range(2)]


def _dtype(name: str) -> Any:
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise CheckpointError(f"the checkpoint holds the dtype {name}, which this PyTorch lacks")
    return dtype


def _view(decoder: Decoder, node: Any) -> Any:
    dtype, shape = _dtype(node[2]), node[3]
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    raw = decoder.view(node[1], np.uint8, [*shape, dtype.itemsize]).reshape(-1)
    with warnings.catch_warnings():
        # It is only ever copied from.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(raw).view(dtype).view(shape)


def _into_module(decoder: Decoder, module: Any, node: Any, path: str) -> Build:
    """Straight into the module's own tensors, so that the model is never in memory twice."""
    present, saved = module.state_dict(), decoder.pairs(node)
    decoder.require_keys(present, saved, f"{path}.state_dict()")

    def in_place(value: Any) -> bool:
        # An empty buffer is a placeholder that the module will size as it loads.
        return isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value) and value.numel() > 0

    builds = {
        key: decoder.into(present[key], item, f"{path}.state_dict()[{key!r}]")
        if in_place(present[key])
        else decoder.fresh(item)
        for key, item in saved.items()
    }
    state = decoder.with_metadata(lambda: OrderedDict(present | {key: build() for key, build in builds.items()}), node)
    return decoder.loading(module, state, path)


def _is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _layout(tensor: Any) -> dict[str, Any]:
    mesh = tensor.device_mesh
    return {
        "shape": list(tensor.shape),
        "mesh": mesh.mesh.tolist(),
        "placements": [_describe(each) for each in tensor.placements],
    }


def _describe(placement: Any) -> str:
    """Our own words: PyTorch's repr may change between the save and the restore."""
    facts = (getattr(placement, name, None) for name in ("dim", "split_factor", "reduce_op"))
    return ":".join([type(placement).__name__.lstrip("_").lower(), *(str(each) for each in facts if each is not None)])


def _fresh_dtensor(decoder: Decoder, node: Any) -> Build:
    """As an optimizer's state is: on the mesh of a DTensor that the state already holds, laid out the same."""
    local, layout = fresh(decoder, node[1]), node[2]
    if decoder.whole is None:
        return local
    if "layouts" not in decoder.memo:
        decoder.memo["layouts"] = {
            repr(_layout(each)): each for each in filter(_is_dtensor, _tensors_in(decoder.whole))
        }
    exact = decoder.memo["layouts"].get(repr(layout))
    mesh = next(
        (each.device_mesh for each in decoder.memo["layouts"].values() if _layout(each)["mesh"] == layout["mesh"]), None
    )
    if mesh is None:
        raise CheckpointError(f"the checkpoint holds a DTensor on the mesh {layout['mesh']}, but the state holds none")
    module, shape = sys.modules["torch.distributed.tensor"], torch.Size(layout["shape"])
    placements = exact.placements if exact is not None else [_placement(module, each) for each in layout["placements"]]
    stride = torch.empty(shape, device="meta").stride()
    return lambda: module.DTensor.from_local(local(), mesh, placements, run_check=False, shape=shape, stride=stride)


def _placement(module: Any, description: str) -> Any:
    match description.split(":"):
        case ["replicate"]:
            return module.Replicate()
        case ["shard", dim]:
            return module.Shard(int(dim))
        case ["partial", operation]:
            return module.Partial(operation)
    raise CheckpointError(f"the checkpoint holds a DTensor placed as {description}, but the state holds none like it")


def _tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, torch.nn.Module):
        yield from value.parameters()
    elif isinstance(value, torch.optim.Optimizer):
        yield from _tensors_in(value.param_groups)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
    elif hasattr(value, "state_dict"):
        yield from _tensors_in(value.state_dict())
