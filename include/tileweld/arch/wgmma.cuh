// A warpgroup's asynchronous tensor-core product: 64 rows by N columns, 32 bytes deep.
//
// Warp w holds rows 16w to 16w + 15. sum[4j] to sum[4j + 3] are mma.cuh's 16 x 8 sum for columns 8j to 8j + 7, and an A
// in registers is mma.cuh's A. N follows from the length of `sum`: 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 136, 160,
// 192, 224 or 256.
//
//     wgmma_fence(sum);
//     for (k...) wgmma<__half>(sum, a_descriptor, b_descriptor, k > 0);
//     wgmma_commit();
//     wgmma_wait<0>(sum);
#pragma once

#include <tileweld/arch/target.cuh>
#include <tileweld/core/element.cuh>

TILEWELD_BEGIN_NAMESPACE
namespace detail::arch {

/// The contiguous index of an operand in shared memory. Only 16-bit types can be `mn`.
enum class contiguous { k, mn };

/// Keeps the compiler from moving any access to these registers across this point.
template <class T, int Count>
TILEWELD_DEVICE void pin(T (&registers)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if constexpr (std::is_array_v<T>) {
      pin(registers[i]);
    } else if constexpr (std::is_same_v<T, float>) {
      asm volatile("" : "+f"(registers[i])::"memory");
    } else {
      asm volatile("" : "+r"(registers[i])::"memory");
    }
  }
}

/// Comes before the first product, and whenever other instructions have touched its sums or its A registers.
template <class... Registers>
TILEWELD_DEVICE void wgmma_fence(Registers&... touched) {
  (pin(touched), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

TILEWELD_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most `Pending` committed groups are in flight. Name the sums that are then read.
template <int Pending, class... Registers>
TILEWELD_DEVICE void wgmma_wait(Registers&... finished) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  (pin(finished), ...);
}

// clang-format off
#define TILEWELD_NAMES_8 "%0,%1,%2,%3"
#define TILEWELD_NAMES_16 TILEWELD_NAMES_8 ",%4,%5,%6,%7"
#define TILEWELD_NAMES_24 TILEWELD_NAMES_16 ",%8,%9,%10,%11"
#define TILEWELD_NAMES_32 TILEWELD_NAMES_24 ",%12,%13,%14,%15"
#define TILEWELD_NAMES_48 TILEWELD_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define TILEWELD_NAMES_64 TILEWELD_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define TILEWELD_NAMES_80 TILEWELD_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define TILEWELD_NAMES_96 TILEWELD_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define TILEWELD_NAMES_112 TILEWELD_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define TILEWELD_NAMES_128 TILEWELD_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define TILEWELD_NAMES_136 TILEWELD_NAMES_128 ",%64,%65,%66,%67"
#define TILEWELD_NAMES_160 TILEWELD_NAMES_136 ",%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define TILEWELD_NAMES_192 TILEWELD_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define TILEWELD_NAMES_224 TILEWELD_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define TILEWELD_NAMES_256 TILEWELD_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define TILEWELD_SUMS_8(i) "+f"(sum[i]), "+f"(sum[(i) + 1]), "+f"(sum[(i) + 2]), "+f"(sum[(i) + 3])
#define TILEWELD_SUMS_16(i) TILEWELD_SUMS_8(i), TILEWELD_SUMS_8((i) + 4)
#define TILEWELD_SUMS_24(i) TILEWELD_SUMS_16(i), TILEWELD_SUMS_8((i) + 8)
#define TILEWELD_SUMS_32(i) TILEWELD_SUMS_16(i), TILEWELD_SUMS_16((i) + 8)
#define TILEWELD_SUMS_48(i) TILEWELD_SUMS_32(i), TILEWELD_SUMS_16((i) + 16)
#define TILEWELD_SUMS_64(i) TILEWELD_SUMS_32(i), TILEWELD_SUMS_32((i) + 16)
#define TILEWELD_SUMS_80(i) TILEWELD_SUMS_64(i), TILEWELD_SUMS_16((i) + 32)
#define TILEWELD_SUMS_96(i) TILEWELD_SUMS_64(i), TILEWELD_SUMS_32((i) + 32)
#define TILEWELD_SUMS_112(i) TILEWELD_SUMS_96(i), TILEWELD_SUMS_16((i) + 48)
#define TILEWELD_SUMS_128(i) TILEWELD_SUMS_64(i), TILEWELD_SUMS_64((i) + 32)
#define TILEWELD_SUMS_136(i) TILEWELD_SUMS_128(i), TILEWELD_SUMS_8((i) + 64)
#define TILEWELD_SUMS_160(i) TILEWELD_SUMS_128(i), TILEWELD_SUMS_32((i) + 64)
#define TILEWELD_SUMS_192(i) TILEWELD_SUMS_128(i), TILEWELD_SUMS_64((i) + 64)
#define TILEWELD_SUMS_224(i) TILEWELD_SUMS_192(i), TILEWELD_SUMS_32((i) + 96)
#define TILEWELD_SUMS_256(i) TILEWELD_SUMS_128(i), TILEWELD_SUMS_128((i) + 64)

#define TILEWELD_WGMMA_ASM(n, types, accumulate, operands, ...)                                      \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " accumulate ", 0;"                                    \
               " wgmma.mma_async.sync.aligned.m64n" #n types " {" TILEWELD_NAMES_##n "}, " operands ";}" \
               : TILEWELD_SUMS_##n(0) : __VA_ARGS__)

// tf32 takes no transposition flags.
#define TILEWELD_WGMMA(n, accumulate, operands, flags, ...)                                          \
  if constexpr (std::is_same_v<Operand, __half>) {                                                   \
    TILEWELD_WGMMA_ASM(n, "k16.f32.f16.f16", accumulate, operands ", p, 1, 1, " flags, __VA_ARGS__);   \
  } else if constexpr (std::is_same_v<Operand, __nv_bfloat16>) {                                     \
    TILEWELD_WGMMA_ASM(n, "k16.f32.bf16.bf16", accumulate, operands ", p, 1, 1, " flags, __VA_ARGS__); \
  } else {                                                                                           \
    static_assert(std::is_same_v<Operand, float> && B == contiguous::k, "tf32 operands are K-major"); \
    TILEWELD_WGMMA_ASM(n, "k8.f32.tf32.tf32", accumulate, operands ", p, 1, 1", __VA_ARGS__);        \
  }

// sum = a b, plus sum where `accumulate`. Operand is __half, __nv_bfloat16, or float for tf32. B comes by descriptor; A
// by descriptor or in registers. i0 to i6 name the operands that follow the sums.
#define TILEWELD_DEFINE_WGMMA(n, i0, i1, i2, i3, i4, i5, i6)                                         \
  template <class Operand, contiguous A = contiguous::k, contiguous B = contiguous::k>               \
  TILEWELD_DEVICE void wgmma(float (&sum)[(n) / 2], std::uint64_t a, std::uint64_t b, bool accumulate = true) { \
    static_assert(is_16_bit<Operand> || A == contiguous::k, "tf32 operands are K-major");            \
    TILEWELD_WGMMA(n, i2, i0 ", " i1, i3 ", " i4, "l"(a), "l"(b), "r"(static_cast<int>(accumulate)), \
                   "n"(static_cast<int>(A)), "n"(static_cast<int>(B)))                               \
  }                                                                                                  \
  template <class Operand, contiguous B = contiguous::k>                                             \
  TILEWELD_DEVICE void wgmma(float (&sum)[(n) / 2], const std::uint32_t (&a)[4], std::uint64_t b,    \
                             bool accumulate = true) {                                               \
    TILEWELD_WGMMA(n, i5, "{" i0 "," i1 "," i2 "," i3 "}, " i4, i6, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), \
                   "l"(b), "r"(static_cast<int>(accumulate)), "n"(static_cast<int>(B)))              \
  }

TILEWELD_DEFINE_WGMMA(8, "%4", "%5", "%6", "%7", "%8", "%9", "%10")
TILEWELD_DEFINE_WGMMA(16, "%8", "%9", "%10", "%11", "%12", "%13", "%14")
TILEWELD_DEFINE_WGMMA(24, "%12", "%13", "%14", "%15", "%16", "%17", "%18")
TILEWELD_DEFINE_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
TILEWELD_DEFINE_WGMMA(48, "%24", "%25", "%26", "%27", "%28", "%29", "%30")
TILEWELD_DEFINE_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
TILEWELD_DEFINE_WGMMA(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46")
TILEWELD_DEFINE_WGMMA(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54")
TILEWELD_DEFINE_WGMMA(112, "%56", "%57", "%58", "%59", "%60", "%61", "%62")
TILEWELD_DEFINE_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
TILEWELD_DEFINE_WGMMA(136, "%68", "%69", "%70", "%71", "%72", "%73", "%74")
TILEWELD_DEFINE_WGMMA(160, "%80", "%81", "%82", "%83", "%84", "%85", "%86")
TILEWELD_DEFINE_WGMMA(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102")
TILEWELD_DEFINE_WGMMA(224, "%112", "%113", "%114", "%115", "%116", "%117", "%118")
TILEWELD_DEFINE_WGMMA(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134")
// clang-format on

#undef TILEWELD_DEFINE_WGMMA
#undef TILEWELD_WGMMA
#undef TILEWELD_WGMMA_ASM
#undef TILEWELD_NAMES_8
#undef TILEWELD_SUMS_8
#undef TILEWELD_NAMES_16
#undef TILEWELD_SUMS_16
#undef TILEWELD_NAMES_24
#undef TILEWELD_SUMS_24
#undef TILEWELD_NAMES_32
#undef TILEWELD_SUMS_32
#undef TILEWELD_NAMES_48
#undef TILEWELD_SUMS_48
#undef TILEWELD_NAMES_64
#undef TILEWELD_SUMS_64
#undef TILEWELD_NAMES_80
#undef TILEWELD_SUMS_80
#undef TILEWELD_NAMES_96
#undef TILEWELD_SUMS_96
#undef TILEWELD_NAMES_112
#undef TILEWELD_SUMS_112
#undef TILEWELD_NAMES_128
#undef TILEWELD_SUMS_128
#undef TILEWELD_NAMES_136
#undef TILEWELD_SUMS_136
#undef TILEWELD_NAMES_160
#undef TILEWELD_SUMS_160
#undef TILEWELD_NAMES_192
#undef TILEWELD_SUMS_192
#undef TILEWELD_NAMES_224
#undef TILEWELD_SUMS_224
#undef TILEWELD_NAMES_256
#undef TILEWELD_SUMS_256

}  // namespace detail::arch
TILEWELD_END_NAMESPACE
