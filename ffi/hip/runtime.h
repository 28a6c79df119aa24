// Loads and launches a kernel that is given as bytes: through HIP with PG_ROCM, through CUDA's driver with PG_CUDA,
// and otherwise as a library for the CPU. XLA has loaded the GPU's runtime, so the build needs nothing of it.
#pragma once

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <stdexcept>
#include <string>

#include "arguments.h"

namespace pallas_gemm::hip {

constexpr char kKernelName[] = "pallas_gemm_hip";

struct BlockSize {
  int threads, shared_bytes;
};

// Everything here throws std::runtime_error if it fails.
inline void* symbol(void* library, const char* name) {
  void* const address = dlsym(library, name);
  if (!address) throw std::runtime_error(std::string(name) + " was not found");
  return address;
}

#if defined(PG_ROCM) || defined(PG_CUDA)

// The two have the same functions, under nearly the same names. Each returns 0, or the number of an error.
#ifdef PG_ROCM
constexpr const char* kLibraries[] = {"libamdhip64.so.7", "libamdhip64.so"};
#define PG_EITHER(hip, cuda) #hip
#else
constexpr const char* kLibraries[] = {"libcuda.so.1"};
#define PG_EITHER(hip, cuda) #cuda
#endif

// Only the copy that XLA has loaded knows its streams.
inline void* loaded_runtime() {
  for (const char* name : kLibraries) {
    if (void* const library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) return library;
  }
  throw std::runtime_error(std::string(kLibraries[0]) + " is not loaded");
}

template <typename... Parameters>
void call_runtime(const char* name, Parameters... arguments) {
  static void* const library = loaded_runtime();
  if (const int error = reinterpret_cast<int (*)(Parameters...)>(symbol(library, name))(arguments...)) {
    throw std::runtime_error(name + (" failed with error " + std::to_string(error)));
  }
}

inline int current_device() {
  int device;
  call_runtime(PG_EITHER(hipGetDevice, cuCtxGetDevice), &device);
  return device;
}

class Kernel {
 public:
  int blocks_per_core;

  Kernel(std::string_view image, BlockSize size) : image_(image), size_(size) {
    void* module;
    call_runtime(PG_EITHER(hipModuleLoadData, cuModuleLoadData), &module, image_.data());
    call_runtime(PG_EITHER(hipModuleGetFunction, cuModuleGetFunction), &function_, module, kKernelName);
#ifdef PG_CUDA
    constexpr int kMaxDynamicSharedSizeBytes = 8;
    call_runtime("cuFuncSetAttribute", function_, kMaxDynamicSharedSizeBytes, size.shared_bytes);
#endif
    call_runtime(
        PG_EITHER(hipModuleOccupancyMaxActiveBlocksPerMultiprocessor, cuOccupancyMaxActiveBlocksPerMultiprocessor),
        &blocks_per_core, function_, size.threads, static_cast<size_t>(size.shared_bytes));
  }

  void launch(Arguments arguments, void* stream) const {
    void *parameters[] = {&arguments}, **extra = nullptr;
    const unsigned threads = size_.threads, shared_bytes = size_.shared_bytes;
    call_runtime(PG_EITHER(hipModuleLaunchKernel, cuLaunchKernel), function_, arguments.blocks, 1u, 1u, threads, 1u, 1u,
                 shared_bytes, stream, parameters, extra);
  }

 private:
  const std::string image_;  // The runtime may read it after loading.
  const BlockSize size_;
  void* function_;
};

#else

inline int current_device() { return 0; }

class Kernel {
 public:
  int blocks_per_core = 1;

  // The file stays open, because the loader would take a later one with the same path for this one.
  Kernel(std::string_view image, BlockSize size) : size_(size) {
    const int file = memfd_create(kKernelName, MFD_CLOEXEC);
    if (::write(file, image.data(), image.size()) != static_cast<ssize_t>(image.size())) {
      throw std::runtime_error("the simulated kernel could not be put in a file");
    }
    void* const library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
    if (!library) throw std::runtime_error(dlerror());
    function_ = reinterpret_cast<decltype(function_)>(symbol(library, kKernelName));
  }

  void launch(const Arguments& arguments, void*) const {
    if (const char* fault = function_(arguments, size_.threads, size_.shared_bytes)) {
      throw std::runtime_error(std::string("the simulated kernel failed: ") + fault);
    }
  }

 private:
  const BlockSize size_;
  const char* (*function_)(const Arguments&, int, int);
};

#endif

}  // namespace pallas_gemm::hip
