// What kernels use of the C library's headers, which NVRTC does not have. It has the functions
// built in, so only types and constants are needed. The values are those of 64-bit Linux.
#ifndef KERNELPKG_NVRTC_PRELUDE
#define KERNELPKG_NVRTC_PRELUDE

// Under NVRTC, libcu++ and <cuda_pipeline.h> declare int64_t themselves, as a long long. A unit
// that fails for that reason is compiled again with their choice.
#ifndef KERNELPKG_INT64
#define KERNELPKG_INT64 long
#endif

#define KERNELPKG_INTEGERS                                                          \
  typedef signed char int8_t;        typedef unsigned char uint8_t;                 \
  typedef short int16_t;             typedef unsigned short uint16_t;               \
  typedef int int32_t;               typedef unsigned int uint32_t;                 \
  typedef KERNELPKG_INT64 int64_t;   typedef unsigned KERNELPKG_INT64 uint64_t;     \
  typedef KERNELPKG_INT64 intptr_t;  typedef unsigned KERNELPKG_INT64 uintptr_t;    \
  typedef long ptrdiff_t;            typedef unsigned long size_t;
KERNELPKG_INTEGERS
namespace std { KERNELPKG_INTEGERS }
#undef KERNELPKG_INTEGERS

#define CHAR_BIT 8
#define INT8_MIN (-128)
#define INT8_MAX 127
#define UINT8_MAX 255
#define INT16_MIN (-32768)
#define INT16_MAX 32767
#define UINT16_MAX 65535
#define INT32_MIN (-2147483647 - 1)
#define INT32_MAX 2147483647
#define UINT32_MAX 4294967295U
#define INT64_MIN (-9223372036854775807L - 1)
#define INT64_MAX 9223372036854775807L
#define UINT64_MAX 18446744073709551615UL
#define SIZE_MAX UINT64_MAX
#define INT_MIN (-2147483647 - 1)  // not by the names above, which libcu++ defines by these
#define INT_MAX 2147483647
#define UINT_MAX 4294967295U
#define LLONG_MIN (-9223372036854775807LL - 1)
#define LLONG_MAX 9223372036854775807LL
#define ULLONG_MAX 18446744073709551615ULL

#define FLT_MIN 1.17549435082228750797e-38F
#define FLT_MAX 3.40282346638528859812e+38F
#define FLT_EPSILON 1.1920928955078125e-7F
#define DBL_MIN 2.22507385850720138309e-308
#define DBL_MAX 1.79769313486231570815e+308
#define DBL_EPSILON 2.22044604925031308085e-16
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define M_PI 3.14159265358979323846
#define M_LN2 0.69314718055994530942
#define M_LOG2E 1.4426950408889634074
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440
#define M_2_SQRTPI 1.12837916709551257390

#endif
