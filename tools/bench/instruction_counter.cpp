// This plug-in for qemu prints how many instructions a program with one thread has run.
// conda-forge's qemu has no header for plug-ins, so the few functions that it needs are declared
// here.

#include <cinttypes>
#include <cstddef>
#include <cstdio>

extern "C" {
using TranslationCallback = void(uint64_t plugin, void* block);
using ExecutionCallback = void(unsigned cpu, void* data);
using ExitCallback = void(uint64_t plugin, void* data);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t plugin, TranslationCallback* callback);
void qemu_plugin_register_vcpu_tb_exec_cb(void* block, ExecutionCallback* callback, int flags,
                                          void* data);
void qemu_plugin_register_atexit_cb(uint64_t plugin, ExitCallback* callback, void* data);
size_t qemu_plugin_tb_n_insns(const void* block);
}

namespace {

uint64_t instructions = 0;

// A block's callback is given its number of instructions in place of a pointer.
void watch(uint64_t /*plugin*/, void* block) {
  qemu_plugin_register_vcpu_tb_exec_cb(
      block,
      [](unsigned /*cpu*/, void* count) { instructions += reinterpret_cast<uintptr_t>(count); }, 0,
      reinterpret_cast<void*>(qemu_plugin_tb_n_insns(block)));  // NOLINT(*-no-int-to-ptr)
}

}  // namespace

extern "C" {
[[gnu::visibility("default")]] int qemu_plugin_version = 4;

[[gnu::visibility("default")]] int qemu_plugin_install(uint64_t plugin, const void* /*info*/,
                                                       int /*count*/, char** /*words*/) {
  qemu_plugin_register_vcpu_tb_trans_cb(plugin, watch);
  qemu_plugin_register_atexit_cb(
      plugin,
      [](uint64_t /*plugin*/, void* /*data*/) {
        std::fprintf(stderr, "%" PRIu64 "\n", instructions);
      },
      nullptr);
  return 0;
}
}
