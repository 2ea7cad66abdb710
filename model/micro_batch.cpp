#include "model/micro_batch.h"

#include <numeric>

#include "kernels/patches.h"
#include "kernels/rope.h"
#include "model/generation_cache.h"
#include "model/image_shares.h"
#include "model/layers/scope.h"
#include "model/model.h"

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
    context.lengths = lengths;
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

// The tokens that a place in a stage of the decoder has between blocks.
Extent tokens_at(const BatchPlan& plan, int index, const Layout& layout, int place) {
    const int sharing = layout.sharing_ranks();
    return Cuts::chunks(plan.micro_batches[place / sharing][index].tokens, sharing)[place % sharing];
}

class Uploader {
public:
    Uploader(const Model& model, const BatchPlan& plan, int index, const PackedSamples& samples)
        : spec_(model.spec()),
          mesh_(model.mesh()),
          layout_(mesh_.layout()),
          device_(model.device()),
          plan_(plan),
          index_(index),
          shape_(mesh_.stage() < 0 ? nothing_ : plan.micro_batches[layout_.data_rank_of(mesh_.rank())][index]),
          samples_(samples),
          tokens_(Cuts::chunks(shape_.tokens, mesh_.sharing().size())),
          my_tokens_(tokens_[mesh_.sharing().index()]) {
        std::tie(batch.decoder.cp, batch.decoder.tp) = by_cp_and_tp(mesh_, tokens_);
        if (spec_.config.vision) add_images(*spec_.config.vision);
        if (layout_.is_placed(Tower::embedding)) {
            add_lookups();
        } else if (mesh_.stage() == 0) {
            add_ids();
        }
        if (mesh_.stage() >= 0) add_decoder();
        if (layout_.has_head(mesh_.rank())) add_labels();
    }

    MicroBatch batch;

private:
    void add_decoder() {
        AttentionContext& context = batch.decoder;
        batch.tokens_through = context.cp.mine().count;
        std::vector<int64_t> lengths;
        for (const int sample : shape_.samples) {
            const int64_t rejected = plan_.samples[sample].pair.rejected_tokens;
            lengths.push_back(plan_.samples[sample].tokens - rejected);
            if (rejected > 0) lengths.push_back(rejected);
        }
        const Tensor positions = upload_rows(device_, samples_.positions, context.cp.mine(), 3);
        describe_attention(context, device_, spec_.config.decoder.rope, positions, samples_.sample_offsets, lengths,
                           true);
        if (!spec_.config.decoder.experts) return;
        const int first = layout_.place_of(Tower::decoder, mesh_.rank()) % layout_.stage_ranks() - mesh_.ep().index();
        for (int member = 0; member < layout_.ep; member++)
            batch.ep_tokens.push_back(tokens_at(plan_, index_, layout_, first + member).count);
        std::vector<int32_t> offsets;
        for (const int32_t offset : samples_.sample_offsets)
            offsets.push_back(static_cast<int32_t>(Extent{0, offset}.within(my_tokens_).count));
        batch.sample_offsets = device_.upload(offsets, std::ssize(lengths) + 1);
    }

    void add_ids() {
        const Extent mine = share_of(spec_.config.decoder.vocabulary, mesh_.tp());
        std::vector<int32_t> ids = samples_.ids;
        for (int32_t& id : ids) id = id >= mine.first && id < mine.end() ? static_cast<int32_t>(id - mine.first) : -1;
        batch.ids = upload_rows(device_, ids, batch.decoder.cp.mine());
    }

    // `samples_.lookup_ids` has the whole of each micro-batch in which this rank serves anyone.
    void add_lookups() {
        const std::vector<int> source_ranks = layout_.source_ranks(Tower::embedding);
        const int me = layout_.place_of(Tower::embedding, mesh_.rank());
        Route& route = batch.word_route = Route(mesh_.all());
        std::vector<int64_t> counts(mesh_.table().size());
        std::vector<int32_t> ids;
        int64_t ids_end = 0;
        for (int place = 0, last_data_rank = -1; place < layout_.stage_ranks(); place++) {
            const Extent tokens = tokens_at(plan_, index_, layout_, place);
            const int client = layout_.rank_at(Tower::decoder, place);
            counts[source_ranks[place]] += tokens.count;
            if (client == mesh_.rank())
                route.receive(layout_.rank_at(Tower::embedding, source_ranks[place]), tokens.count);
            if (source_ranks[place] != me) continue;
            route.send(client, {route.rows_sent(), tokens.count});

            const int data_rank = place / layout_.sharing_ranks();
            const int64_t length = plan_.micro_batches[data_rank][index_].tokens;
            if (std::exchange(last_data_rank, data_rank) != data_rank) ids_end += length;
            if (!samples_.lookup_ids.empty())
                std::copy_n(samples_.lookup_ids.begin() + ids_end - length + tokens.first, tokens.count,
                            std::back_inserter(ids));
        }
        if (me < 0) return;
        batch.lookups.group = &mesh_.table();
        for (const int64_t count : counts) batch.lookups.cuts.bounds.push_back(batch.lookups.cuts.total() + count);
        batch.ids = device_.empty(DType::int32, batch.lookups.cuts.total());
        device_.upload(batch.lookups.my_rows(batch.ids), ids.data(), std::ssize(ids) * size_of(DType::int32));
        batch.tokens_through = route.rows_sent();
    }

    // A label belongs to the rank that has the token before it. Without data, they are taken to be evenly spread.
    void add_labels() {
        const std::vector<int32_t>& rows = samples_.target_rows;
        Cuts labels = Cuts::chunks(shape_.labels, mesh_.sharing().size());
        for (size_t i = 0; i < labels.bounds.size() && !rows.empty(); i++)
            labels.bounds[i] = std::lower_bound(rows.begin(), rows.end(), tokens_.bounds[i]) - rows.begin();
        std::tie(batch.cp_labels, batch.tp_labels) = by_cp_and_tp(mesh_, labels);
        batch.target_rows = upload_indices_in(device_, rows, my_tokens_, batch.tp_labels.mine().count);
        batch.targets = upload_rows(device_, samples_.targets, batch.cp_labels.mine());
    }

    void add_images(const VisionConfig& vision) {
        const ImageShares shares(plan_, index_, layout_, mesh_.rank(), vision);
        std::vector<int32_t> sent_rows;
        batch.image_route = shares.route(mesh_.all(), sent_rows);
        batch.image_rows = upload_indices_in(device_, samples_.image_rows, my_tokens_,
                                             mesh_.stage() < 0 ? 0 : shares.tokens_received());
        if (!mesh_.has(Tower::vision)) return;
        std::vector<int64_t> lengths;
        for (const ImageShares::Image& image : shares.mine()) lengths.push_back(image.patches);
        add_patches(vision, lengths);
        if (!sent_rows.empty()) add_repeats(sent_rows);
    }

    void add_repeats(const std::vector<int32_t>& sent_rows) {
        std::vector<int32_t> first(batch.merged.mine().count, -1);
        std::vector<int32_t> again = first;
        for (int32_t at = 0; at < std::ssize(sent_rows); at++)
            (first[sent_rows[at]] < 0 ? first : again)[sent_rows[at]] = at;
        batch.sent_rows = device_.upload(sent_rows, std::ssize(sent_rows));
        batch.sent_at = {device_.upload(first, std::ssize(first)), device_.upload(again, std::ssize(again))};
    }

    // The patches of one token stay on one rank, for the mergers.
    void add_patches(const VisionConfig& vision, const std::vector<int64_t>& lengths) {
        const int64_t patches = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
        const int64_t per_token = vision.merge * vision.merge;
        batch.merged = {&mesh_.vision_tp(), Cuts::chunks(patches / per_token, mesh_.vision_tp().size())};
        batch.tokens_through = batch.merged.cuts.total();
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
    const Layout& layout_;
    Device& device_;
    const BatchPlan& plan_;
    int index_;
    const MicroBatchShape nothing_;
    const MicroBatchShape& shape_;
    const PackedSamples& samples_;
    Cuts tokens_;
    Extent my_tokens_;
};

}  // namespace

Sequences AttentionContext::within(int64_t window) const {
    Sequences windowed = cache != nullptr ? cache->sequences : sequences;
    if (window == 0 || window >= windowed.longest) return windowed;
    windowed.window = window;
    for (const int64_t length : lengths) {
        if (length > window) windowed.pairs -= (length - window) * (length - window + 1) / 2;
    }
    return windowed;
}

std::vector<std::pair<int, SampleParts>> samples_needed(const ModelConfig& config, const Layout& layout, int rank,
                                                        const BatchPlan& plan, int index) {
    std::set<std::pair<int, int64_t>> encoded;
    if (config.vision) {
        for (const auto& image : ImageShares(plan, index, layout, rank, *config.vision).mine())
            encoded.emplace(image.sample, image.number);
    }
    std::set<int> served;
    if (layout.exchanges_lookups()) {
        const std::vector<int> source_ranks = layout.source_ranks(Tower::embedding);
        for (int place = 0; place < layout.stage_ranks(); place++) {
            if (layout.rank_at(Tower::embedding, source_ranks[place]) == rank)
                served.insert(place / layout.sharing_ranks());
        }
    }
    const int my_data_rank = layout.data_rank_of(rank);
    std::vector<std::pair<int, SampleParts>> list;
    for (int data_rank = 0; data_rank < layout.data_ranks(); data_rank++) {
        for (const int sample : plan.micro_batches[data_rank][index].samples) {
            SampleParts parts{.tokens = data_rank == my_data_rank, .lookups = served.contains(data_rank)};
            const int64_t images = std::ssize(plan.samples[sample].images);
            for (int64_t number = 0; number < images; number++) {
                if (!encoded.contains({sample, number})) parts.skipped_images.insert(number);
            }
            if (parts.tokens || parts.lookups || std::ssize(parts.skipped_images) < images)
                list.emplace_back(sample, std::move(parts));
        }
    }
    return list;
}

MicroBatch upload_micro_batch(const Model& model, const BatchPlan& plan, int index, const PackedSamples& samples) {
    return Uploader(model, plan, index, samples).batch;
}

}  // namespace titanite
