/* What TVM's CUDA takes from the host's headers under nvcc. NVRTC has none of them. */
#pragma once

namespace cuda::std {
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using uint64_t = unsigned long;

template <class A, class B> constexpr bool is_same_v = false;
template <class A> constexpr bool is_same_v<A, A> = true;
template <class A, class B> struct is_same { static constexpr bool value = is_same_v<A, B>; };
template <bool, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };
template <bool, class Yes, class No> struct conditional { using type = Yes; };
template <class Yes, class No> struct conditional<false, Yes, No> { using type = No; };

/* TVM's preamble names these, and nothing that it generates uses them. */
template <class> struct is_integral;
template <class> struct is_signed;
template <class> struct is_unsigned;
template <class> struct is_floating_point;
}

/* As in cuda.h. */
struct alignas(128) CUtensorMap {
  unsigned long opaque[16];
};

#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
