#include "tools/cli/flags/engine_flags.h"

namespace kvtrie {
namespace {

void declare_type(Options& options, std::string_view name, std::optional<ElementType>& type) {
  std::vector<std::string> words;
  std::vector<ElementType> types;
  for (const ElementType each : kElementTypes) {
    if (!is_llama_cache_type(each)) continue;
    words.emplace_back(traits(each).name);
    types.push_back(each);
  }
  options.choice(
      name, words, [&type, types](size_t i) { type = types[i]; },
      "by default the stored session's type, or f16");
}

}  // namespace

void EngineFlags::declare(Options& options) {
  declare_model(options);
  declare_llama(options);
}

void EngineFlags::declare_linked(Options& options) {
  needs_linked_ = true;
  model_.declare(options);
  declare_llama(options);
}

void EngineFlags::declare_model(Options& options) {
  model_.declare(options);
  server_.declare(options);
}

void EngineFlags::declare_llama(Options& options) {
  options.number("ctx-size,c", options_.context_tokens, 1U, kMaxRows,
                 "the most tokens to allow (default: the model's training length)");
  options.number("batch-size,b", options_.engine.batch_tokens, 2U, 1U << 20, "as in llama.cpp");
  options.number("ubatch-size,ub", options_.engine.micro_batch_tokens, 1U, 1U << 20,
                 "as in llama.cpp");
  declare_type(options, "cache-type-k,ctk", options_.cache.key_type);
  declare_type(options, "cache-type-v,ctv", options_.cache.value_type);
  options.choice(
      "flash-attn,fa", {"off", "on", "auto"},
      [this](size_t i) {
        if (i < 2) options_.cache.flash_attention = i == 1;
      },
      "by default as for the stored session");
  options.flag("swa-full", options_.engine.full_window,
               "keep all of a sliding-window cache, so that any prefix can be restored");
  options.number("gpu-layers,ngl", options_.engine.gpu_layers, -1, 1 << 20, "as in llama.cpp");
  options.flag("verbose,v", options_.engine.verbose, "show llama.cpp's log");
}

void EngineFlags::resolve(Context& context) {
  Options own;
  model_.declare(own);
  declare_llama(own);
  // Parsing sets every switch anew, so those that were given are kept apart.
  const auto switches =
      std::tuple(options_.engine.full_window, options_.engine.verbose, model_.settings().any_shape);
  own.parse(server_.take_own_flags());
  std::tie(options_.engine.full_window, options_.engine.verbose, model_.settings().any_shape) =
      switches;
  server_.complete(model_.settings(), context);
  if (server_.is_given() && !has_model())
    fail(ErrorKind::kInvalidArgument,
         "--server needs the model that it is to run; give --model FILE.gguf");
}

ModelRunner& EngineFlags::load(Context& context, bool requires_model) {
  if (server_.is_used() && !needs_linked_)
    options_.server = [this, &context](const RunnerOptions& options) {
      return server_.open(model_, options, context);
    };
  if (requires_model && !has_model())
    fail(ErrorKind::kInvalidArgument, "this command runs a model; give --model FILE.gguf");
  return runner_.emplace(model_.load(context), options_, context.runtime(), context.notices());
}

}  // namespace kvtrie
