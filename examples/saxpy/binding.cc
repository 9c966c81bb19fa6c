// In Python: kernelpkg.get("examples/saxpy").load().saxpy(2.0, x, y)
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include "kernel.cuh"

using tvm::ffi::TensorView;

static bool is_float_vector(TensorView t) {
  return t.device().device_type == kDLCUDA && t.IsContiguous() && t.dtype().code == kDLFloat &&
         t.dtype().bits == 32;
}

static void saxpy(double a, TensorView x, TensorView y) {
  if (!is_float_vector(x) || !is_float_vector(y) || x.numel() != y.numel()) {
    TVM_FFI_THROW(ValueError) << "x and y must be contiguous float32 CUDA tensors of one size";
  }
  auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, x.device().device_id));
  const cudaError_t status = launch_saxpy(a, static_cast<const float*>(x.data_ptr()),
                                          static_cast<float*>(y.data_ptr()), x.numel(), stream);
  if (status != cudaSuccess) TVM_FFI_THROW(RuntimeError) << cudaGetErrorString(status);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(saxpy, saxpy);
