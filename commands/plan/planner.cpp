#include "commands/plan/planner.h"

#include <charconv>

#include "commands/setup/choose_layout.h"
#include "commands/setup/data_feed.h"
#include "commands/setup/memory_check.h"
#include "commands/setup/training_defaults.h"
#include "core/text.h"
#include "data/workers.h"
#include "model/recommender/recommender.h"
#include "parallel/connections.h"

namespace titanite {
namespace {

constexpr int64_t usual_tokens = 2048;
constexpr int64_t most_images = 1 << 22;  // in a step

ImageSize parse_image_size(const std::string& text) {
    const auto side = [](std::string_view digits) {
        int64_t value = 0;
        const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
        return error == std::errc() && end == digits.data() + digits.size() && value <= 100'000 ? value : 0;
    };
    const size_t cross = text.find_first_of("xX");
    ImageSize size{};
    if (cross != std::string::npos) {
        size.width = side(text.substr(0, cross));
        size.height = side(text.substr(cross + 1));
    }
    if (size.width <= 0 || size.height <= 0) {
        throw InputError(
            "--image-size must be a width and a height of 1 to 100000 pixels, as in 640x480, not \"{:.80}\"", text);
    }
    return size;
}

// Its images come first, each between two markers.
SampleShape describe_sample(const SampleSettings& settings, int64_t tokens, int64_t batch_size, const ModelSpec& spec) {
    SampleShape sample{tokens};
    const int64_t images = settings.images.value_or(settings.image_size.empty() ? 0 : 1);
    int64_t taken = 1;  // nothing predicts the first token
    if (images > 0) {
        if (!spec.images) throw InputError("--images and --image-size are for a model with a vision tower");
        if (images * batch_size > most_images)
            throw InputError("--images x --batch-size may be at most {}", format_count(most_images));
        const ImageSize size = parse_image_size(settings.image_size.empty() ? "512x512" : settings.image_size);
        Grid grid;
        try {
            grid = spec.images->grid_for(size);
        } catch (const InputError& error) {
            throw InputError("--image-size {}: {}", settings.image_size, error.what());
        }
        const int64_t each = spec.images->tokens(grid) + 2;
        taken = images * each;
        if (taken >= sample.tokens) {
            throw InputError(
                "{} of {}x{} would take {} of a sample's {}. Raise --seq-len, which counts them too, or lower "
                "--max-pixels",
                count_of(images, "image"), size.width, size.height, format_count(taken),
                count_of(sample.tokens, "token"));
        }
        for (int64_t image = 0; image < images; image++) sample.images.push_back({grid, image * each + 1});
    }
    sample.labels = settings.labels.value_or(sample.tokens - taken);
    if (sample.labels > sample.tokens - taken)
        throw InputError("--labels {} is more than the {} that a sample can have", sample.labels,
                         sample.tokens - taken);
    return sample;
}

// Two such sequences, which share their images.
SampleShape as_pair(const SampleShape& side) {
    SampleShape pair{2 * side.tokens, 2 * side.labels, side.images, {side.tokens, side.labels}};
    for (ImageShape& image : pair.images) image.repeat_token = side.tokens + image.first_token;
    return pair;
}

}  // namespace

Workload::Workload(const Settings& settings) : model(settings.model), batch(settings.batch) {
    ModelFolder folder(model, Command::plan, !settings.data.files.empty());
    spec = folder.spec;
    choose_schedule(settings.schedule, model, spec.config.decoder.width, batch.size,
                    batch.size);  // for what it refuses
    if (settings.data.files.empty() && spec.config.recommender) {
        spec.config.recommender->batch_size = batch.size;
        samples.assign(batch.size, typical_sample(*spec.config.recommender));
        return;
    }
    if (settings.data.files.empty()) {
        const std::optional<int64_t> most = model.encoding.max_tokens;
        const int64_t tokens = settings.data.seq_len.value_or(most.value_or(usual_tokens));
        const SampleShape sample =
            describe_sample(settings.plan.sample, std::min(tokens, most.value_or(tokens)), batch.size, spec);
        samples.assign(batch.size, spec.loss.takes_pairs() ? as_pair(sample) : sample);
        return;
    }
    if (settings.plan.sample.images || settings.plan.sample.labels || !settings.plan.sample.image_size.empty())
        throw InputError("--images, --image-size and --labels describe a sample where there is no --data; give either");
    Batch first = read_batch(settings, folder, settings.watch.graph_step.value_or(1));
    spec = folder.spec;
    samples = std::move(first.plan.samples);
    target_rows.resize(samples.size());
    for (size_t index = 0; index < first.micro_batches.size(); index++) {
        for (const int sample : first.plan.micro_batches[0][index].samples)
            target_rows[sample] = std::move(first.micro_batches[index].target_rows);
    }
}

std::vector<std::string> Cluster::hosts() const {
    std::vector<std::string> names(ranks);
    for (int rank = 0; rank < ranks; rank++) names[rank] = fmt::format("host {}", rank / ranks_per_host);
    return names;
}

double DryRuns::seconds() const {
    double longest = 0;
    for (const PlayedRank& rank : played) longest = std::max(longest, rank.end);
    return longest;
}

int64_t DryRuns::peak_bytes() const {
    int64_t most = 0;
    for (const Footprint& footprint : footprints) most = std::max(most, footprint.peak);
    return most;
}

int64_t DryRuns::host_bytes() const { return std::ranges::max(footprints, {}, &Footprint::host).host; }

double DryRuns::mfu(const Hardware& hardware) const {
    double flops = 0;
    for (const int entry : entry_of) flops += static_cast<double>(traces[entry].matmul_flops);
    return flops / (hardware.flops * static_cast<double>(entry_of.size()) * seconds());
}

Planner::Planner(const LayoutSettings& settings, const Workload& workload, const Cluster& cluster, int threads)
    : asked_recompute_(settings.recompute),
      workload_(workload),
      cluster_(cluster),
      threads_(threads),
      layout_(choose_layout(settings, workload.spec, cluster.hosts(), true)),
      stand_in_for_(cluster.ranks, -1),
      rules_(packing_rules(workload.batch, layout_, cluster.hardware.backend)) {
    std::map<std::string, int> first_with;
    const auto visit = [&](int rank) {
        if (stand_in_for_[rank] >= 0) return;
        stand_in_for_[rank] = first_with.emplace(layout_.role_of(rank), rank).first->second;
        if (stand_in_for_[rank] == rank) stand_ins_.push_back(rank);
    };
    for (int place = 0; place < layout_.size_of(Tower::decoder); place++) visit(layout_.rank_at(Tower::decoder, place));
    for (const Tower tower : {Tower::embedding, Tower::vision}) {
        if (layout_.is_placed(tower)) visit(layout_.rank_at(tower, layout_.source_ranks(tower)[0]));
    }
    for (int rank = 0; rank < cluster.ranks; rank++) visit(rank);
    std::sort(stand_ins_.begin(), stand_ins_.end());
    batch_ = rules_.plan(workload.samples, *rules_.limits.begin());

    for (const int rank : stand_ins_) {
        if (cluster.transport == Transport::mpi || !cluster.has_memory_for_nccl) break;
        const std::unique_ptr<Device> device = Device::null();
        Mesh mesh(*device, layout_, rank);
        nccl_bytes_ = std::max(
            nccl_bytes_, titanite::nccl_bytes(connections_of(mesh, cluster.transport == Transport::nccl_gathers)));
    }
    memory_bytes_ = std::max<int64_t>(0, cluster.hardware.memory_bytes - nccl_bytes_);
}

// As the loader does for a first batch, but a limit is only worked out once it is needed.
void Planner::check_memory(const std::vector<int>& ranks) {
    const std::vector<Recompute> choices = recompute_choices(asked_recompute_);
    for (const Recompute recompute : choices) {
        layout_.recompute = recompute;
        check_ = worst_of(map_on_threads(std::ssize(ranks), threads_, [&](int64_t index) {
            return find_memory_limit(workload_.spec, layout_, ranks[index], imitation(), memory_bytes_,
                                     workload_.batch.size);
        }));
        const MemoryLimit& limit = check_.limit;
        const bool admitted =
            std::ranges::all_of(workload_.samples, [&](const auto& one) { return limit.admits(one); });
        if (!admitted && recompute != choices.back()) continue;
        if (!asked_recompute_ && starves_gpu(limit, workload_.batch, layout_, cluster_.hardware.backend)) continue;
        rules_.limits = {{recompute, limit}};
        for (const PackingRules::Way& way : rules_.ways_for(workload_.samples)) {
            batch_ = rules_.plan(workload_.samples, way);
            if (!admitted) return;
            const auto excess = [&](int64_t index) {
                return excess_of(workload_.spec, layout_, ranks[index], imitation(), memory_bytes_, limit, batch_,
                                 micro_batches_of(ranks[index]));
            };
            if (std::ranges::max(map_on_threads(std::ssize(ranks), threads_, excess)) == 0) return;
        }
    }
}

std::string Planner::problem(const DryRuns& runs) const {
    const std::string has = format_bytes(memory_bytes_);
    if (!check_.fits())
        return fmt::format("even the shortest sample needs {}, and a rank has {}", format_bytes(check_.least_bytes),
                           has);
    if (runs.peak_bytes() > memory_bytes_)
        return fmt::format("the step needs {}, and a rank has {}", format_bytes(runs.peak_bytes()), has);
    if (runs.host_bytes() > cluster_.hardware.host_memory_bytes) {
        return fmt::format("--offload needs {} of the host's memory, and a rank has {}",
                           format_bytes(runs.host_bytes()), format_bytes(cluster_.hardware.host_memory_bytes));
    }
    for (const SampleShape& sample : batch_.samples) {
        if (check_.limit.admits(sample)) continue;
        return fmt::format("train allows for the worst batch, and would refuse a sample of {} as too long for {}",
                           count_of(sample.tokens, "token"), has);
    }
    return "";
}

// Of the data, only where the labels lie decides any size.
std::vector<PackedSamples> Planner::micro_batches_of(int rank) const {
    std::vector<PackedSamples> micro_batches;
    if (workload_.target_rows.empty() || !layout_.has_head(rank)) return micro_batches;
    for (const MicroBatchShape& micro_batch : batch_.micro_batches[layout_.data_rank_of(rank)]) {
        std::vector<int32_t>& rows = micro_batches.emplace_back().target_rows;
        int64_t start = 0;
        for (const int sample : micro_batch.samples) {
            for (const int32_t row : workload_.target_rows[sample]) rows.push_back(static_cast<int32_t>(start + row));
            start += batch_.samples[sample].tokens;
        }
    }
    return micro_batches;
}

DryRuns Planner::dry_run(const std::vector<int>& ranks, double skew) const {
    DryRuns runs{.footprints = std::vector<Footprint>(ranks.size())};
    runs.traces = map_on_threads(std::ssize(ranks), threads_, [&](int64_t entry) {
        DryRun run(workload_.spec, layout_, ranks[entry], imitation(skew));
        Tracer tracer(run.mesh(), cluster_.hardware, cluster_.transport);
        const Watching watching(run.mesh().device(), tracer);
        runs.footprints[entry] = run.step(batch_, micro_batches_of(ranks[entry]));
        if (entry == 0) runs.parameters = run.parameters().count();
        return tracer.finish();
    });
    // With skew, each rank supposes that it is the one that gets more than its share.
    const bool on_gpu = cluster_.transport != Transport::mpi;
    runs.played = play(runs.traces, on_gpu ? Wires::beside_kernels : Wires::when_waited);
    for (int rank = 0; rank < cluster_.ranks; rank++) {
        const int runner = std::binary_search(ranks.begin(), ranks.end(), rank) ? rank : stand_in_for_[rank];
        runs.entry_of.push_back(std::lower_bound(ranks.begin(), ranks.end(), runner) - ranks.begin());
    }
    return runs;
}

Graph Planner::record(int rank, const DryRuns& runs, bool log_calls) const {
    DryRun run(workload_.spec, layout_, rank, imitation());
    Device& device = run.mesh().device();
    Recorder recorder(run.mesh());
    Replay replay(device, cluster_.hardware, runs.played[runs.entry_of[rank]]);
    CallLog log(run.mesh(), cluster_.transport);
    const Watching recording(device, recorder);
    const Watching replaying(device, replay);
    std::optional<Watching> logging;
    if (log_calls) logging.emplace(device, log);
    run.step(batch_, micro_batches_of(rank));
    return recorder.finish(replay.times, false);
}

}  // namespace titanite
