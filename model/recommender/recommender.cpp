#include "model/recommender/recommender.h"

#include <cmath>
#include <numeric>

#include "kernels/elementwise.h"
#include "model/recommender/dense_tower.h"
#include "model/recommender/id_exchange.h"
#include "model/recommender/inputs.h"
#include "model/recommender/sparse_tower.h"

namespace titanite {
namespace {

class Recommender final : public Network {
public:
    Recommender(Parameters& parameters, const ModelSpec& spec)
        : config_(*spec.config.recommender),
          dtype_(spec.dtype),
          mesh_(parameters.mesh()),
          server_of_(mesh_.layout().source_ranks(Tower::embedding)),
          sharding_(config_, mesh_.table().size()) {
        const Tower sparse = mesh_.layout().placement_of(Tower::embedding);
        tables_ = add<SparseTower>(sparse, parameters, sparse, config_, sharding_);
        const Scope::Site site{parameters, spec.tuning, Tower::decoder, mesh_.tp(), 0};
        const Block* features = add<DenseInput>(Tower::decoder);
        const Block::Sources vectors{add<BottomMlp>(Tower::decoder, site, features, config_), tables_};
        if (config_.interaction == Interaction::dot) {
            add<DotProducts>(Tower::decoder, vectors, config_);
        } else {
            add<CrossNetwork>(Tower::decoder, site, vectors, config_);
        }
        add<TopMlp>(Tower::decoder, site, blocks.back().block.get(), config_);
    }

    std::string describe() const override { return describe_tables(config_, mesh_.layout()); }

    bool looks_ahead() const override { return sharding_.members() > 1; }
    void expect(const BatchPlan& plan, std::span<const PackedSamples> micro_batches) override {
        next_ = {&plan, micro_batches};
    }

    // In training this batch's ids have usually come during the step before, and the next batch's set out now. A dry
    // run stands for such a step.
    void begin_batch(const BatchPlan& plan, std::span<const PackedSamples> micro_batches, bool training) override {
        if (!mesh_.has(Tower::embedding)) return;
        Device& device = mesh_.device();
        const bool imitates = training && device.is_null() && looks_ahead();
        if (imitates) expect(plan, {});
        const Labelled labelled(device, Label{"ids", "forward"});
        ArrivingBags own = training && !coming_.groups.empty() ? std::exchange(coming_, {})
                                                               : exchange_ids(plan, micro_batches, !imitates);
        own.pending.wait();
        bags_ = std::move(own.groups);
        if (!training) return;

        for (size_t index = 0; index < bags_.size(); index++) {
            ParamBuffer& stack = *tables_->groups()[index].stack;
            const GroupBags& bags = bags_[index];
            stack.sparse_gradient = {bags.rows, bags.offsets,
                                     device.empty(dtype_, bags.bags.total(), stack.stacked_rows().columns())};
        }
        const Labelled ahead(device, "next_ids");
        if (const auto [next_plan, next_samples] = std::exchange(next_, {}); next_plan != nullptr)
            coming_ = exchange_ids(*next_plan, next_samples, true);
    }

    void end_batch() override {
        const Labelled labelled(mesh_.device(), Label{"next_ids", "forward"});
        coming_.pending.wait();
        bags_.clear();
    }

    MicroBatch upload(const Model& /*model*/, const BatchPlan& plan, int index,
                      const PackedSamples& samples) const override {
        MicroBatch batch;
        auto& inputs = batch.other_inputs.emplace<RecommenderInputs>();
        const Layout& layout = mesh_.layout();
        inputs.route = route(plan, index);
        if (mesh_.has(Tower::embedding)) {
            const Served served = served_in(plan, index);
            inputs.served = {&mesh_.table(), served.samples};
            batch.tokens_through = served.ids[mesh_.table().index()];
            for (size_t group = 0; group < bags_.size(); group++) {
                const auto& [rows, offsets, bags, lookups] = bags_[group];
                const Extent mine = bags[index];
                const Tensor& dy = tables_->groups()[group].stack->sparse_gradient.dy;
                inputs.groups.push_back({rows, offsets.slice_rows(mine.first, mine.count + 1), lookups[index].count,
                                         dy ? dy.slice_rows(mine.first, mine.count) : dy});
            }
        }
        if (mesh_.has(Tower::decoder)) {
            Device& device = mesh_.device();
            const MicroBatchShape& shape = plan.micro_batches[layout.data_rank_of(mesh_.rank())][index];
            batch.tokens_through = shape.tokens;
            inputs.labels = device.upload(samples.features.labels, shape.labels);
            inputs.dense = device.upload(samples.features.dense, shape.labels, config_.dense_features);
            if (dtype_ != DType::fp32) {
                const Tensor wide =
                    std::exchange(inputs.dense, device.empty(dtype_, shape.labels, config_.dense_features));
                device.run(Copy{inputs.dense, wide});
            }
        }
        return batch;
    }

private:
    template <class Kind, class... Args>
    const Kind* add(Tower tower, Args&&... args) {
        auto block = std::make_unique<Kind>(std::forward<Args>(args)...);
        const Kind* added = block.get();
        blocks.push_back({std::move(block), tower, 0});
        return added;
    }

    // A sample has one label, so a micro-batch's `labels` count its samples.
    Served served_in(const BatchPlan& plan, int index) const {
        Served served{{std::vector<int64_t>(sharding_.members() + 1)}, std::vector<int64_t>(sharding_.members())};
        std::vector<int64_t>& bounds = served.samples.bounds;
        for (size_t place = 0; place < server_of_.size(); place++) {
            bounds[server_of_[place] + 1] += plan.micro_batches[place][index].labels;
            served.ids[server_of_[place]] += plan.micro_batches[place][index].tokens;
        }
        std::partial_sum(bounds.begin(), bounds.end(), bounds.begin());
        return served;
    }

    Route route(const BatchPlan& plan, int index) const {
        const Layout& layout = mesh_.layout();
        Route to_dense(mesh_.all());
        for (int place = 0; place < std::ssize(server_of_); place++) {
            const int64_t samples = plan.micro_batches[place][index].labels;
            const int client = layout.rank_at(Tower::decoder, place);
            const int server = layout.rank_at(Tower::embedding, server_of_[place]);
            if (client == mesh_.rank()) to_dense.receive(server, samples);
            if (server == mesh_.rank()) to_dense.send(client, {to_dense.rows_sent(), samples});
        }
        return to_dense;
    }

    ArrivingBags exchange_ids(const BatchPlan& plan, std::span<const PackedSamples> micro_batches, bool travels) const {
        std::vector<Served> served;
        served.reserve(plan.halves.size());
        for (int index = 0; index < plan.halves.size(); index++) served.push_back(served_in(plan, index));
        return start_id_exchange(mesh_.table(), config_, sharding_, tables_->groups(), served, micro_batches, travels);
    }

    const RecommenderConfig& config_;
    DType dtype_;
    Mesh& mesh_;
    std::vector<int> server_of_;  // for each place in the dense tower, a member of the sparse one
    ShardingPlan sharding_;
    const SparseTower* tables_ = nullptr;

    std::vector<GroupBags> bags_;  // of the batch that is under way
    std::pair<const BatchPlan*, std::span<const PackedSamples>> next_;
    ArrivingBags coming_;  // that one's
};

}  // namespace

std::unique_ptr<Network> make_recommender(Parameters& parameters, const ModelSpec& spec) {
    return std::make_unique<Recommender>(parameters, spec);
}

SampleShape typical_sample(const RecommenderConfig& config) {
    return {std::max<int64_t>(std::llround(config.ids_in_sample()), 1), 1};
}

MemoryCheck find_recommender_limit(const ModelSpec& spec, const Layout& layout, int rank, const Imitation& imitation,
                                   int64_t room, int64_t batch_size) {
    constexpr int64_t fewest_samples = 32;
    constexpr int64_t unlimited = 1 << 30;
    const SampleShape sample = typical_sample(*spec.config.recommender);
    const int64_t all = divide_up(batch_size, layout.data_ranks());
    for (int64_t samples = all;; samples = divide_up(samples, 2)) {
        const int64_t tokens = samples * sample.tokens;
        const BatchPlan plan = plan_batch(std::vector(batch_size, sample), layout.data_ranks(), tokens);
        const int64_t peak = DryRun(spec, layout, rank, imitation).step(plan).peak;
        if (peak <= room) return {{samples == all ? unlimited : tokens}, peak};
        if (samples <= fewest_samples) return {{0}, peak};
    }
}

std::string describe_tables(const RecommenderConfig& config, const Layout& layout) {
    std::vector<int> ranks(layout.size_of(Tower::embedding));
    for (int member = 0; member < std::ssize(ranks); member++) ranks[member] = layout.rank_at(Tower::embedding, member);
    return fmt::format("tables, with {}:\n{}", config.row_wise_adagrad ? "row-wise Adagrad" : "Adagrad",
                       ShardingPlan(config, static_cast<int>(ranks.size())).describe(ranks));
}

}  // namespace titanite
