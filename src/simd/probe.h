/* Detection of the instruction sets that both the processor and the operating system support. */
#if (defined(__x86_64__) || defined(_M_X64)) && defined(_MSC_VER)
#include <intrin.h>
static int has_cpuid_bits(int leaf, int register_index, unsigned bits) {
    int registers[4];
    __cpuid(registers, 0);
    if (registers[0] < leaf) return 0;
    __cpuidex(registers, leaf, 0);
    return ((unsigned)registers[register_index] & bits) == bits;
}
static int is_state_saved_by_os(unsigned state_mask) {
    return has_cpuid_bits(1, 2, 1u << 27 /* OSXSAVE */) && (_xgetbv(0) & state_mask) == state_mask;
}
/* SSE and AVX state; FMA, POPCNT and F16C; BMI1, AVX2 and BMI2. */
#define has_avx2() \
    (is_state_saved_by_os(0x06) && has_cpuid_bits(1, 2, 1u << 12 | 1u << 23 | 1u << 29) && \
     has_cpuid_bits(7, 1, 1u << 3 | 1u << 5 | 1u << 8))
/* Mask and ZMM state; AVX-512 F, DQ, BW and VL; VNNI. */
#define has_avx512() \
    (has_avx2() && is_state_saved_by_os(0xE6) && has_cpuid_bits(7, 1, 3u << 16 | 3u << 30) && \
     has_cpuid_bits(7, 2, 1u << 11))
static int has_avxvnni_bit(void) { /* has_avx2() implies that leaf 7 exists; its EAX is the last subleaf */
    int registers[4];
    __cpuidex(registers, 7, 0);
    if (registers[0] < 1) return 0;
    __cpuidex(registers, 7, 1);
    return registers[0] >> 4 & 1;
}
#elif defined(__x86_64__)
#include <cpuid.h>
static int has_f16c(void) { /* older compilers' __builtin_cpu_supports rejects "f16c" */
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
static int has_avxvnni_bit(void) { /* older compilers lack bit_AVXVNNI; EAX of subleaf 0 is the last subleaf */
    unsigned eax, ebx, ecx, edx;
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || eax < 1) return 0;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);
}
#define HAS(feature) (__builtin_cpu_supports(feature) != 0)
#define has_avx2() (HAS("avx2") && HAS("fma") && HAS("bmi") && HAS("bmi2") && HAS("popcnt") && has_f16c())
#define has_avx512() \
    (has_avx2() && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl") && HAS("avx512vnni"))
#else
#define has_avx2() 0
#define has_avx512() 0
#define has_avxvnni_bit() 0
#endif
#define has_avxvnni() (has_avx2() && has_avxvnni_bit())

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#define has_neon() ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0)
#elif defined(__aarch64__) && defined(__APPLE__)
#define has_neon() 1
#else
#define has_neon() 0
#endif
