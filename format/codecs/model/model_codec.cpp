// The model codec is exact, and smaller than the exact codec: it runs the model over the tokens,
// and codes only how the stored rows differ from those that it computed. So decoding runs the same
// model again, in kvtrie's own forward pass, which gives equal bits on every machine.

#include "format/codecs/model/model_rows.h"
#include "format/records/row_io.h"

namespace kvtrie {
namespace {

class ModelCodec final : public SessionCodec {
 public:
  ModelCodec()
      : SessionCodec({.id = Codec::kModel,
                      .name = "model",
                      .default_level = kHighestLevel,
                      .manner = "against the model",
                      .what_fits = "the model predicts only a text's K and V, from its start, as "
                                   "f32, f16, bf16 or q8_0",
                      .needs_tokens = true,
                      .decodes_with_model = true}) {}

  CodecFit fit(const CodecInput& input) const override {
    const ModelShape& shape = input.runtime.models.model_for(input.info).shape();
    return can_be_modelled(shape, input.layout, input.read_tokens()) ? CodecFit::kFits
                                                                     : CodecFit::kUnfit;
  }

  // A profile predicts only the layers that the level does not run.
  bool uses_profile(const CodingOptions& options, const CacheLayout& layout) const override {
    const size_t layers = layout.sections[kModelledSection].planes.size() / 2;
    return layers_at_level(layers, options.level) != layers &&
           SessionCodec::uses_profile(options, layout);
  }

  bool store_section(const SectionJob& job, SectionPath& path) const override {
    if (job.plan.index != kModelledSection) return SessionCodec::store_section(job, path);
    const Section& section = job.source.section();
    ModelForecaster forecaster(job.runtime.models.model_for(job.info), job.source.shapes(),
                               [&](size_t plane, uint32_t position, ByteSpan rows) {
                                 gather_rows(job.file, section, section.planes[plane], position,
                                             rows);
                               });
    SectionPlan plan = job.plan;
    plan.near_pieces = nullptr;
    plan.model = &forecaster;
    plan.tokens = job.tokens;
    insert_exact(job.archive, job.runtime, job.source, plan, section.rows, path);
    return false;
  }

  bool decodes_in_order(size_t section) const override { return section == kModelledSection; }

  std::unique_ptr<PathDecoder> make_path_decoder(Archive& archive,
                                                 Runtime& runtime) const override {
    return std::make_unique<ModelRows>(archive, runtime);
  }
};

}  // namespace

const SessionCodec& model_codec() {
  static const ModelCodec codec;
  return codec;
}

}  // namespace kvtrie
