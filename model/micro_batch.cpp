#include "model/micro_batch.h"

#include <numeric>

#include "kernels/patches.h"
#include "kernels/rope.h"
#include "model/image_shares.h"
#include "model/model.h"
#include "model/scope.h"

namespace titanite {
namespace {

// Some rows of an array that has `width` values to a row. On the null device the array may be empty.
template <class T>
Tensor upload_rows(Device& device, const std::vector<T>& values, Extent rows, int64_t width = 1) {
    Tensor tensor = device.empty(dtype_of<T>(), rows.count, width);
    if (!values.empty()) device.upload(tensor, values.data() + rows.first * width, tensor.bytes());
    return tensor;
}

// Those of some ascending indices that lie in `part`, counted from its start. There must be `count` of them.
Tensor upload_indices_in(Device& device, const std::vector<int32_t>& indices, Extent part, int64_t count) {
    std::vector<int32_t> inside;
    for (const int32_t index : indices) {
        if (index >= part.first && index < part.end()) inside.push_back(static_cast<int32_t>(index - part.first));
    }
    return device.upload(inside, count);
}

void describe_attention(AttentionContext& context, Device& device, const RopeConfig& rope, const Tensor& positions,
                        const std::vector<int32_t>& offsets, const std::vector<int64_t>& lengths, bool causal) {
    Sequences& sequences = context.sequences;
    sequences.query_offsets = sequences.key_offsets = device.upload(offsets, std::ssize(lengths) + 1);
    sequences.causal = causal;
    for (const int64_t length : lengths) {
        sequences.longest = std::max(sequences.longest, length);
        sequences.pairs += causal ? length * (length + 1) / 2 : length * length;
    }
    const int64_t pairs = std::ssize(rope.frequencies);
    context.rope_table = device.empty(DType::fp32, positions.rows(), 2 * pairs);
    device.run(RopeTable{context.rope_table, positions, device.upload(rope.frequencies, pairs),
                         device.upload(rope.axes, pairs)});
}

// Rows that are cut among all the ranks that share a micro-batch, as cp sees them and then as tp does.
std::pair<Split, Split> by_cp_and_tp(Mesh& mesh, const Cuts& cuts) {
    return {{&mesh.cp(), cuts.joined(mesh.tp().size())},
            {&mesh.tp(), cuts.inside(mesh.cp().index(), mesh.tp().size())}};
}

class Uploader {
public:
    Uploader(const Model& model, const BatchPlan& plan, int index, const PackedSamples& samples)
        : spec_(model.spec()),
          mesh_(model.mesh()),
          device_(model.device()),
          plan_(plan),
          pack_(plan.packs[mesh_.layout().data_rank_of(mesh_.rank())][index]),
          samples_(samples),
          tokens_(Cuts::even(pack_.tokens, mesh_.sharing().size())),
          my_tokens_(tokens_[mesh_.sharing().index()]) {
        add_decoder();
        if (mesh_.layout().has_embedding(mesh_.rank())) add_ids();
        if (mesh_.layout().has_head(mesh_.rank())) add_labels();
        if (const auto& vision = spec_.config.vision) {
            const ImageShares shares(plan, index, mesh_.layout(), mesh_.rank(), vision->merge * vision->merge);
            batch.image_route = shares.route(mesh_.image_sharing());
            batch.image_rows =
                upload_indices_in(device_, samples.image_rows, my_tokens_, batch.image_route.rows_received());
            if (mesh_.layout().has_embedding(mesh_.rank())) add_patches(*vision, shares.patches_of_my_images());
        }
    }

    MicroBatch batch;

private:
    void add_decoder() {
        AttentionContext& context = batch.decoder;
        std::tie(context.cp, context.tp) = by_cp_and_tp(mesh_, tokens_);
        std::vector<int64_t> lengths;
        for (const int sample : pack_.samples) lengths.push_back(plan_.samples[sample].tokens);
        const Tensor positions = upload_rows(device_, samples_.positions, context.cp.mine(), 3);
        describe_attention(context, device_, spec_.config.decoder.rope, positions, samples_.sample_offsets, lengths,
                           true);
        if (!spec_.config.decoder.experts) return;
        std::vector<int32_t> offsets;
        for (const int32_t offset : samples_.sample_offsets)
            offsets.push_back(static_cast<int32_t>(Extent{0, offset}.within(my_tokens_).count));
        batch.sample_offsets = device_.upload(offsets, std::ssize(lengths) + 1);
    }

    void add_ids() {
        const Extent words = share_of(spec_.config.decoder.vocabulary, mesh_.tp());
        std::vector<int32_t> ids = samples_.ids;
        for (int32_t& id : ids)
            id = id >= words.first && id < words.end() ? static_cast<int32_t>(id - words.first) : -1;
        batch.ids = upload_rows(device_, ids, batch.decoder.cp.mine());
    }

    // A label belongs to the rank that has the token before it. Without data, they are taken to be evenly spread.
    void add_labels() {
        const std::vector<int32_t>& rows = samples_.target_rows;
        Cuts labels = Cuts::even(pack_.labels, mesh_.sharing().size());
        for (size_t i = 0; i < labels.bounds.size() && !rows.empty(); i++)
            labels.bounds[i] = std::lower_bound(rows.begin(), rows.end(), tokens_.bounds[i]) - rows.begin();
        std::tie(batch.cp_labels, batch.tp_labels) = by_cp_and_tp(mesh_, labels);
        batch.target_rows = upload_indices_in(device_, rows, my_tokens_, batch.tp_labels.mine().count);
        batch.targets = upload_rows(device_, samples_.targets, batch.cp_labels.mine());
    }

    // The patches of one token stay on one rank, for the mergers.
    void add_patches(const VisionConfig& vision, const std::vector<int64_t>& lengths) {
        const int64_t patches = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
        const int64_t per_token = vision.merge * vision.merge;
        batch.merged = {&mesh_.vision_tp(), Cuts::even(patches / per_token, mesh_.vision_tp().size())};
        const Split& tp = batch.vision.tp = {batch.merged.group, batch.merged.cuts.times(per_token)};
        const Tensor places = device_.upload(samples_.patch_places, patches, 4);
        describe_attention(batch.vision, device_, vision.rope, places, samples_.image_offsets, lengths, false);
        batch.patch_places = tp.my_rows(places);
        batch.patches = device_.empty(spec_.dtype, tp.mine().count, vision.patch_values());
        const Tensor pixels = upload_rows(device_, samples_.pixels, tp.mine(), vision.patch_values());
        device_.run(NormalizePixels{batch.patches, pixels, spec_.images->scale, spec_.images->shift});
    }

    const ModelSpec& spec_;
    Mesh& mesh_;
    Device& device_;
    const BatchPlan& plan_;
    const Pack& pack_;
    const PackedSamples& samples_;
    Cuts tokens_;
    Extent my_tokens_;
};

}  // namespace

MicroBatch upload_micro_batch(const Model& model, const BatchPlan& plan, int index, const PackedSamples& samples) {
    return Uploader(model, plan, index, samples).batch;
}

}  // namespace titanite
