/* Stands in for libnvidia-ml.so.1 on machines with no NVIDIA driver.
 *
 * FBGEMM's CUDA wheel links against these six functions, so it cannot be imported without them even to run on
 * the CPU. Each gives the answer of a real NVML whose driver is not loaded. */

enum { NVML_ERROR_DRIVER_NOT_LOADED = 9 };

#define NO_DRIVER(name) \
  int name(void) { return NVML_ERROR_DRIVER_NOT_LOADED; }

NO_DRIVER(nvmlInit_v2)
NO_DRIVER(nvmlDeviceGetCount_v2)
NO_DRIVER(nvmlDeviceGetHandleByIndex_v2)
NO_DRIVER(nvmlDeviceGetPciInfo_v3)
NO_DRIVER(nvmlDeviceGetNvLinkState)
NO_DRIVER(nvmlDeviceGetNvLinkRemotePciInfo_v2)
