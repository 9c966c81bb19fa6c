// Structs with padding before, between and after their fields. Host code includes them too.
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

struct View {
  float* data;
  int n;
};

struct alignas(16) Pair {
  short low;
  double high;
};

struct Batch {
  signed char tag;
  View view;
  __half scale;
  Pair pair;
  __nv_bfloat16 shift;
  bool flag;
};

struct Tiles {
  CUtensorMap map;
  int rank;
};
