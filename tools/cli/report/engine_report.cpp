#include "tools/cli/report/engine_report.h"

namespace kvtrie {

Json json_of(const Prefill& prefill) {
  return {{"restored_tokens", prefill.restored_tokens},
          {"prefilled_tokens", prefill.prefilled_tokens},
          {"restore_seconds", prefill.restore_seconds},
          {"prefill_seconds", prefill.prefill_seconds}};
}

std::string describe(const Prefill& prefill) {
  const std::string prefilled =
      fmt::format("prefilled {} in {:.2f} s", counted(prefill.prefilled_tokens, "token"),
                  prefill.prefill_seconds);
  if (prefill.restored_tokens == 0) return "restored 0 tokens, and " + prefilled;
  return fmt::format("restored {} from '{}' in {:.2f} s, and {}",
                     counted(prefill.restored_tokens, "token"), prefill.restored_from,
                     prefill.restore_seconds, prefilled);
}

std::string describe(const Fidelity& fidelity) {
  return fmt::format(
      "KL {:.2g} nats over {} (99th percentile {:.2g}; the engine's own noise {:.2g}), the same "
      "likeliest token at {:.1f}%, "
      "perplexity {:.2f} against {:.2f}",
      fidelity.mean_kl(), counted(fidelity.divergences.size(), "token"),
      fidelity.percentile_kl(0.99), fidelity.floor_kl, 100 * fidelity.top_agreement,
      fidelity.perplexity, fidelity.reference_perplexity);
}

Json json_of(const Fidelity& fidelity) {
  return {{"tokens", fidelity.divergences.size()},
          {"mean_kl", fidelity.mean_kl()},
          {"floor_kl", fidelity.floor_kl},
          {"p99_kl", fidelity.percentile_kl(0.99)},
          {"top1_agreement", fidelity.top_agreement},
          {"perplexity", fidelity.perplexity},
          {"reference_perplexity", fidelity.reference_perplexity}};
}

void warn_recomputed(Context& context, const std::string& name) {
  context.warn(fmt::format(
      "'{}' has only its tokens, so its cache is recomputed, and is not the original bytes", name));
}

}  // namespace kvtrie
