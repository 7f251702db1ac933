"""`treadle devices`."""

from treadle.errors import DeviceError


def devices() -> None:
    """Print the devices that were found, and why any other kind is unavailable."""
    from treadle.runtime import device_names, open_device
    from treadle.runtime.registry import GPU_KINDS
    from treadle.targets import find_target, target_names

    for kind in ("cpu", *GPU_KINDS):
        try:
            for device in map(open_device, device_names(kind) if kind in GPU_KINDS else [kind]):
                memory = f"{device.memory_bytes / 2**30:.0f} GiB"
                print(f"{device.name:<12}{device.description}; {memory}; target {device.target.name}")
        except DeviceError as error:
            print(f"{kind:<12}unavailable: {error}")
    print(f"{'sim:TARGET':<12}simulates {', '.join(name for name in target_names() if find_target(name).is_gpu)}")
