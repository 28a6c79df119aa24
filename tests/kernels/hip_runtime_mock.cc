// Stands in for HIP or for CUDA's driver, and prints what ffi/hip/runtime.h asks of it. The maker's own header
// declares each function, so a wrong name or a wrong order of parameters shows.
#include <stdio.h>

#include "hip/runtime.h"

#ifdef PG_ROCM
#include <hip/hip_runtime_api.h>
#define EITHER(hip, cuda) hip
#else
#include <cuda.h>
#define EITHER(hip, cuda) cuda
#endif

using namespace pallas_gemm::hip;
using Error = EITHER(hipError_t, CUresult);
using Module = EITHER(hipModule_t, CUmodule);
using Function = EITHER(hipFunction_t, CUfunction);
using Stream = EITHER(hipStream_t, CUstream);

// Handles are strings, so that they can be printed.
template <typename Handle>
static Handle named(const char* name) { return reinterpret_cast<Handle>(const_cast<char*>(name)); }
static const char* name_of(const void* handle) { return static_cast<const char*>(handle); }

Error EITHER(hipGetDevice, cuCtxGetDevice)(int* device) { return *device = 5, Error{}; }

Error EITHER(hipModuleLoadData, cuModuleLoadData)(Module* module, const void* image) {
  *module = named<Module>(name_of(image));
  return Error(name_of(image) == std::string("rubbish") ? 200 : 0);
}

Error EITHER(hipModuleGetFunction, cuModuleGetFunction)(Function* function, Module module, const char* name) {
  printf("get %s from %s\n", name, name_of(module));
  return *function = named<Function>("function"), Error{};
}

#ifdef PG_CUDA
Error cuFuncSetAttribute(Function function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) printf("allow %s %d\n", name_of(function), value);
  return {};
}
#endif

Error EITHER(hipModuleOccupancyMaxActiveBlocksPerMultiprocessor, cuOccupancyMaxActiveBlocksPerMultiprocessor)(
    int* blocks, Function function, int threads, size_t shared_bytes) {
  printf("fit %s threads=%d bytes=%zu\n", name_of(function), threads, shared_bytes);
  return *blocks = 3, Error{};
}

Error EITHER(hipModuleLaunchKernel, cuLaunchKernel)(Function function, unsigned grid_x, unsigned grid_y,
                                                    unsigned grid_z, unsigned x, unsigned y, unsigned z,
                                                    unsigned shared_bytes, Stream stream, void** parameters,
                                                    void** extra) {
  printf("launch %s grid=%u,%u,%u block=%u,%u,%u bytes=%u on %s k=%d extra=%d\n", name_of(function), grid_x, grid_y,
         grid_z, x, y, z, shared_bytes, name_of(stream), static_cast<Arguments*>(parameters[0])->k, extra != nullptr);
  return {};
}

PG_EXPORT void launch(const char* image) {
  try {
    const Kernel kernel(image, {512, 49216});
    Arguments arguments = {};
    arguments.k = 77, arguments.blocks = 40;
    kernel.launch(arguments, named<void*>("stream"));
    printf("device=%d blocks=%d\n", current_device(), kernel.blocks_per_core);
  } catch (const std::runtime_error& fault) {
    printf("%s\n", fault.what());
  }
}
