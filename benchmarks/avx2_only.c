/* Hides AVX-512, AMX and bfloat16 from a process and its children, so that every library takes its AVX2 kernels.
 *
 *     cc -O2 -shared -fPIC benchmarks/avx2_only.c -o avx2_only.so
 *     LD_PRELOAD=$PWD/avx2_only.so python benchmarks/throughput.py ...
 *
 * The libraries' own switches each reach only some of their kernels. This has Linux trap the CPUID instruction
 * instead, which needs `cpuid_fault` in /proc/cpuinfo.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <err.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FEATURES_LEAF 7

static long allow_cpuid(int is_allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed); }

static void answer_cpuid(int number, siginfo_t *fault, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const unsigned char *instruction = (const unsigned char *)registers[REG_RIP];
  if (fault->si_code != SI_KERNEL || instruction[0] != 0x0F || instruction[1] != 0xA2) {
    signal(number, SIG_DFL); /* A real fault, which now happens again. */
    return;
  }
  unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
  allow_cpuid(1);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  allow_cpuid(0);
  if (leaf == FEATURES_LEAF && subleaf == 0) {
    b &= ~0xDC230000u; /* AVX-512 F, DQ, IFMA, PF, ER, CD, BW and VL. */
    c &= ~0x00005842u; /* VBMI, VBMI2, VNNI, BITALG and VPOPCNTDQ. */
    d &= ~0x03C0010Cu; /* 4VNNIW, 4FMAPS, VP2INTERSECT, FP16 and AMX. */
  } else if (leaf == FEATURES_LEAF) {
    a = d = 0; /* AVX-VNNI, bfloat16, AVX10 and all that is newer. */
  }
  registers[REG_RAX] = a;
  registers[REG_RBX] = b;
  registers[REG_RCX] = c;
  registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void trap_cpuid(void) {
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer_cpuid, .sa_flags = SA_SIGINFO}, NULL);
  if (allow_cpuid(0)) err(1, "This machine cannot trap CPUID");
}
