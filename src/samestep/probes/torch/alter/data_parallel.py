"""DataParallel with its replicas run in turn on one device, where the probes can see them."""

from typing import Any

import torch
from torch import nn

from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.alter.devices import Devices
from samestep.probes.torch.observe.models import ORIGIN
from samestep.probes.torch.tensors import map_tensors, tensors_in


class DataParallel:
    def __init__(self, session: Session, devices: Devices) -> None:
        self._session = session
        self._devices = devices

    def patches(self) -> list[Patch]:
        def construct(
            original: Original,
            wrapper: nn.DataParallel,
            module: nn.Module,
            device_ids: Any = None,
            output_device: Any = None,
            dim: int = 0,
        ) -> None:
            nn.Module.__init__(wrapper)
            wrapper.module, wrapper.dim = module, dim
            wrapper.device_ids = list(device_ids or range(self._session.num_devices))
            wrapper.output_device = wrapper.device_ids[0] if output_device is None else output_device
            wrapper.src_device_obj = self._devices.place(wrapper.device_ids[0])
            if len(wrapper.device_ids) == 1:
                module.to(wrapper.src_device_obj)

        def forward(original: Original, wrapper: nn.DataParallel, *args: Any, **kwargs: Any) -> Any:
            outputs = self._run(wrapper.module, args, kwargs, wrapper.device_ids, wrapper.dim)
            return self._moved(outputs, wrapper.output_device)

        def functional(
            original: Original,
            module: nn.Module,
            inputs: Any,
            device_ids: Any = None,
            output_device: Any = None,
            dim: int = 0,
            module_kwargs: Any = None,
        ) -> Any:
            args = inputs if isinstance(inputs, tuple) else (inputs,)
            outputs = self._run(module, args, module_kwargs or {}, device_ids or range(self._session.num_devices), dim)
            return outputs if output_device is None else self._moved(outputs, output_device)

        return [
            Patch("torch.nn", "DataParallel.__init__", construct),
            Patch("torch.nn", "DataParallel.forward", forward),
            Patch("torch.nn.parallel", "data_parallel", functional),
        ]

    def _moved(self, value: Any, device: Any) -> Any:
        placed = "cpu" if device == -1 else self._devices.place(device)
        return map_tensors(lambda _, tensor: tensor.to(placed), value)

    def _run(self, module: nn.Module, args: Any, kwargs: Any, device_ids: Any, dim: int) -> Any:
        session = self._session
        arguments = self._moved((args, kwargs), device_ids[0])  # where the script has put the module
        num_towers = 1 if session.is_reference else len(device_ids)
        if num_towers == 1:
            return module(*arguments[0], **arguments[1])
        session.note("altered", "DataParallel's replicas ran in turn on one device")
        session.note("library", "DataParallel")
        num_chunks = min((len(tensor.chunk(num_towers, dim)) for tensor in tensors_in(arguments)), default=1)
        replicas = [_replica(module, own_buffers=tower > 0) for tower in range(num_chunks)]
        outputs = []
        try:
            for session.tower, replica in enumerate(replicas):
                shard = map_tensors(lambda _, tensor: tensor.chunk(num_towers, dim)[session.tower], arguments)
                outputs.append(replica(*shard[0], **shard[1]))
        finally:
            session.tower = 0
        columns = zip(*map(tensors_in, outputs))
        return map_tensors(lambda _, first: (torch.cat if first.dim() else torch.stack)(next(columns), dim), outputs[0])


def _replica(module: nn.Module, own_buffers: bool) -> nn.Module:
    """As on GPUs, attributes set on any replica are lost, and only the first shares its buffers' memory."""
    replica = compat.replicate(module)
    replica.__dict__[ORIGIN] = module
    compat.own_parameters(replica).update(compat.own_parameters(module))
    for name, buffer in compat.own_buffers(module).items():
        compat.own_buffers(replica)[name] = buffer.clone() if own_buffers and buffer is not None else buffer
    for name, child in compat.children(module).items():
        compat.children(replica)[name] = None if child is None else _replica(child, own_buffers)
    return replica
