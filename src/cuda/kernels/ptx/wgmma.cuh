// wgmma for each tile width, with A in registers or in shared memory. PTX wants every accumulator
// register spelt out, so each width's lists extend the previous width's.
#pragma once

#include <cstdint>

namespace narrowmm::ptx {

// `Text` has the instruction's K and types (kShape), and what follows the scales (kTail).
template <int kWidth>
struct Wgmma;

// clang-format off
#define NM_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define NM_TEXT_8 "%0,%1,%2,%3"
#define NM_SUMS_8 NM_FOUR(0)
#define NM_TEXT_16 NM_TEXT_8 ",%4,%5,%6,%7"
#define NM_SUMS_16 NM_SUMS_8, NM_FOUR(4)
#define NM_TEXT_24 NM_TEXT_16 ",%8,%9,%10,%11"
#define NM_SUMS_24 NM_SUMS_16, NM_FOUR(8)
#define NM_TEXT_32 NM_TEXT_24 ",%12,%13,%14,%15"
#define NM_SUMS_32 NM_SUMS_24, NM_FOUR(12)
#define NM_TEXT_40 NM_TEXT_32 ",%16,%17,%18,%19"
#define NM_SUMS_40 NM_SUMS_32, NM_FOUR(16)
#define NM_TEXT_48 NM_TEXT_40 ",%20,%21,%22,%23"
#define NM_SUMS_48 NM_SUMS_40, NM_FOUR(20)
#define NM_TEXT_56 NM_TEXT_48 ",%24,%25,%26,%27"
#define NM_SUMS_56 NM_SUMS_48, NM_FOUR(24)
#define NM_TEXT_64 NM_TEXT_56 ",%28,%29,%30,%31"
#define NM_SUMS_64 NM_SUMS_56, NM_FOUR(28)
#define NM_TEXT_72 NM_TEXT_64 ",%32,%33,%34,%35"
#define NM_SUMS_72 NM_SUMS_64, NM_FOUR(32)
#define NM_TEXT_80 NM_TEXT_72 ",%36,%37,%38,%39"
#define NM_SUMS_80 NM_SUMS_72, NM_FOUR(36)
#define NM_TEXT_88 NM_TEXT_80 ",%40,%41,%42,%43"
#define NM_SUMS_88 NM_SUMS_80, NM_FOUR(40)
#define NM_TEXT_96 NM_TEXT_88 ",%44,%45,%46,%47"
#define NM_SUMS_96 NM_SUMS_88, NM_FOUR(44)
#define NM_TEXT_104 NM_TEXT_96 ",%48,%49,%50,%51"
#define NM_SUMS_104 NM_SUMS_96, NM_FOUR(48)
#define NM_TEXT_112 NM_TEXT_104 ",%52,%53,%54,%55"
#define NM_SUMS_112 NM_SUMS_104, NM_FOUR(52)
#define NM_TEXT_120 NM_TEXT_112 ",%56,%57,%58,%59"
#define NM_SUMS_120 NM_SUMS_112, NM_FOUR(56)
#define NM_TEXT_128 NM_TEXT_120 ",%60,%61,%62,%63"
#define NM_SUMS_128 NM_SUMS_120, NM_FOUR(60)
#define NM_TEXT_136 NM_TEXT_128 ",%64,%65,%66,%67"
#define NM_SUMS_136 NM_SUMS_128, NM_FOUR(64)
#define NM_TEXT_144 NM_TEXT_136 ",%68,%69,%70,%71"
#define NM_SUMS_144 NM_SUMS_136, NM_FOUR(68)
#define NM_TEXT_152 NM_TEXT_144 ",%72,%73,%74,%75"
#define NM_SUMS_152 NM_SUMS_144, NM_FOUR(72)
#define NM_TEXT_160 NM_TEXT_152 ",%76,%77,%78,%79"
#define NM_SUMS_160 NM_SUMS_152, NM_FOUR(76)
#define NM_TEXT_176 NM_TEXT_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define NM_SUMS_176 NM_SUMS_160, NM_FOUR(80), NM_FOUR(84)
#define NM_TEXT_192 NM_TEXT_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define NM_SUMS_192 NM_SUMS_176, NM_FOUR(88), NM_FOUR(92)
#define NM_TEXT_208 NM_TEXT_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define NM_SUMS_208 NM_SUMS_192, NM_FOUR(96), NM_FOUR(100)
#define NM_TEXT_224 NM_TEXT_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define NM_SUMS_224 NM_SUMS_208, NM_FOUR(104), NM_FOUR(108)
#define NM_TEXT_240 NM_TEXT_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define NM_SUMS_240 NM_SUMS_224, NM_FOUR(112), NM_FOUR(116)
#define NM_TEXT_256 NM_TEXT_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define NM_SUMS_256 NM_SUMS_240, NM_FOUR(120), NM_FOUR(124)

#define NM_WGMMA(N, A0, A1, A2, A3, B, ADD, SHAPE, TAIL, META, PICK)                             \
  template <>                                                                                    \
  struct Wgmma<N> {                                                                              \
    template <class Text, bool kAdd>                                                             \
    static void dense(float* d, const uint32_t (&a)[4], uint64_t b) {                            \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "%" #SHAPE " {" NM_TEXT_##N "}, {%"    \
                   #A0 ",%" #A1 ",%" #A2 ",%" #A3 "}, %" #B ", %" #ADD ", 1, 1 %" #TAIL ";"      \
                   : NM_SUMS_##N                                                                 \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdd}),         \
                     "C"(Text::kShape), "C"(Text::kTail));                                       \
    }                                                                                            \
    template <class Text, bool kAdd>                                                             \
    static void dense(float* d, uint64_t a, uint64_t b) {                                        \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "%" #A3 " {" NM_TEXT_##N "}, %" #A0    \
                   ", %" #A1 ", %" #A2 ", 1, 1 %" #B " %" #B ";"                                 \
                   : NM_SUMS_##N                                                                 \
                   : "l"(a), "l"(b), "n"(int{kAdd}), "C"(Text::kShape), "C"(Text::kTail));       \
    }                                                                                            \
    template <class Text, bool kAdd, int kPick>                                                  \
    static void sparse(float* d, const uint32_t (&a)[4], uint64_t b, uint32_t metadata) {        \
      asm volatile("wgmma.mma_async.sp.sync.aligned.m64n" #N "%" #SHAPE " {" NM_TEXT_##N "}, {%" \
                   #A0 ",%" #A1 ",%" #A2 ",%" #A3 "}, %" #B ", %" #META ", %" #PICK ", %" #ADD   \
                   ", 1, 1 %" #TAIL ";"                                                          \
                   : NM_SUMS_##N                                                                 \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdd}),         \
                     "C"(Text::kSparseShape), "C"(Text::kTail), "r"(metadata), "n"(kPick));      \
    }                                                                                            \
  };

NM_WGMMA(8, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13)
NM_WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17)
NM_WGMMA(24, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21)
NM_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25)
NM_WGMMA(40, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29)
NM_WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33)
NM_WGMMA(56, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37)
NM_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41)
NM_WGMMA(72, 36, 37, 38, 39, 40, 41, 42, 43, 44, 45)
NM_WGMMA(80, 40, 41, 42, 43, 44, 45, 46, 47, 48, 49)
NM_WGMMA(88, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53)
NM_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55, 56, 57)
NM_WGMMA(104, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61)
NM_WGMMA(112, 56, 57, 58, 59, 60, 61, 62, 63, 64, 65)
NM_WGMMA(120, 60, 61, 62, 63, 64, 65, 66, 67, 68, 69)
NM_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71, 72, 73)
NM_WGMMA(136, 68, 69, 70, 71, 72, 73, 74, 75, 76, 77)
NM_WGMMA(144, 72, 73, 74, 75, 76, 77, 78, 79, 80, 81)
NM_WGMMA(152, 76, 77, 78, 79, 80, 81, 82, 83, 84, 85)
NM_WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87, 88, 89)
NM_WGMMA(176, 88, 89, 90, 91, 92, 93, 94, 95, 96, 97)
NM_WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103, 104, 105)
NM_WGMMA(208, 104, 105, 106, 107, 108, 109, 110, 111, 112, 113)
NM_WGMMA(224, 112, 113, 114, 115, 116, 117, 118, 119, 120, 121)
NM_WGMMA(240, 120, 121, 122, 123, 124, 125, 126, 127, 128, 129)
NM_WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135, 136, 137)
// clang-format on

}  // namespace narrowmm::ptx
