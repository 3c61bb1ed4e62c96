"""What FBGEMM's wheels can run on, which they do not say themselves."""

import torch

# Their machine code is for sm_80, sm_90 and sm_100, and they hold no PTX from which a driver could make any other.
_GENERATIONS = (8, 9, 10)


def missing_cuda_kernels(device: torch.device) -> str | None:
    """Why FBGEMM's ops cannot run on this GPU, or None if they can. Imports FBGEMM."""
    import fbgemm_gpu

    if fbgemm_gpu.__variant__ == "cpu":
        return "this build has no CUDA kernels"
    major, minor = torch.cuda.get_device_capability(device)
    return None if major in _GENERATIONS else f"no kernels for sm_{major}{minor}"
