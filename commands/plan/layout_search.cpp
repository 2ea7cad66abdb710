// There are thousands of layouts, and each takes a dry run. So this climbs: it tries every change of one flag to the
// best few so far, until those stay the best. That need not find the best of all.
#include "commands/plan/layout_search.h"

#include <fmt/format.h>

#include <numeric>
#include <set>

#include "commands/flags/flags.h"
#include "commands/setup/choose_layout.h"
#include "commands/setup/choose_tuning.h"
#include "core/log.h"
#include "core/text.h"
#include "data/workers.h"

namespace titanite {
namespace {

constexpr size_t climbers = 3;
constexpr int64_t most_stages = 16;
constexpr int most_ranks_timed = 16;
constexpr int most_ranks_advised = 4096;

const LayoutSettings usual_layout;

// Those that differ from `usual`, without the ones about single tensors.
std::vector<std::string> differing_flags(const LayoutSettings& layout, const LayoutSettings& usual) {
    Settings before{.layout = usual};
    Settings after{.layout = layout};
    after.layout.replicate_below = usual.replicate_below;
    after.layout.replicate = usual.replicate;
    after.layout.shard = usual.shard;
    const std::vector<Flag> unchanged = flags_of(before);
    const std::vector<Flag> flags = flags_of(after);
    std::vector<std::string> words;
    for (size_t i = 0; i < flags.size(); i++) {
        if (flags[i].words() == unchanged[i].words()) continue;
        for (std::string value : flags[i].words()) {
            std::erase(value, ' ');
            words.push_back(fmt::format("--{} {}", flags[i].name, value));
        }
    }
    return words;
}

std::string layout_flags(const LayoutSettings& settings) {
    std::vector<std::string> words = differing_flags(settings, usual_layout);
    if (words.size() > 1 && settings.dp * settings.cp * settings.tp * settings.pp == 1)
        std::erase(words, "--fsdp 1");  // a lone rank
    std::stable_partition(words.begin(), words.end(),
                          [](const std::string& word) { return !word.starts_with("--rec"); });
    return fmt::to_string(fmt::join(words, " "));
}

// Of those that do not fit, the smaller is nearer to it. Of two alike, the simpler is better.
bool is_better(const Candidate& a, const Candidate& b) {
    const auto cost = [](const Candidate& c) {
        return std::tuple(!c.fits, c.fits ? c.seconds : static_cast<double>(c.peak_bytes), c.flags.size());
    };
    return cost(a) < cost(b);
}

// The memory check takes many dry runs, and the smaller micro-batches that it may call for are seldom faster. So a
// layout that is too slow without it is dropped.
std::optional<Candidate> judge(const LayoutSettings& settings, const Workload& workload, const Cluster& cluster,
                               std::optional<double> to_beat = {}) {
    Planner planner(settings, workload, cluster, 1);
    const std::vector<int>& ranks = planner.one_of_each_role();
    DryRuns runs = planner.dry_run(ranks);
    if (to_beat && runs.seconds() > *to_beat) return std::nullopt;
    const BatchPlan unchecked = planner.batch();
    planner.check_memory(ranks);
    if (planner.batch() != unchecked) runs = planner.dry_run(ranks);
    return Candidate{settings,         layout_flags(settings), planner.problem(runs).empty(),
                     runs.seconds(),   runs.peak_bytes(),      runs.mfu(cluster.hardware),
                     runs.host_bytes()};
}

// The search runs one rank of each role. Ranks of one role can differ a little, and a plan of the layout runs them all.
void time_on_all_ranks(Candidate& candidate, const Workload& workload, const Cluster& cluster, int threads) {
    std::vector<int> all(cluster.ranks);
    std::iota(all.begin(), all.end(), 0);
    Planner planner(candidate.settings, workload, cluster, threads);
    planner.check_memory(planner.one_of_each_role());
    const DryRuns runs = planner.dry_run(all);
    candidate.seconds = runs.seconds();
    candidate.peak_bytes = runs.peak_bytes();
    candidate.mfu = runs.mfu(cluster.hardware);
    candidate.host_bytes = runs.host_bytes();
}

class Search {
public:
    Search(const LayoutSettings& given, const Workload& workload, const Cluster& cluster, int threads)
        : given_(given), workload_(workload), cluster_(cluster), threads_(threads) {
        LayoutSettings plain = usual_layout;
        plain.place = given.place;
        ranks_ = choose_layout(plain, workload.spec, cluster.hosts(), true).size_of(Tower::decoder);
    }

    std::vector<Candidate> best(size_t count) {
        LayoutSettings start = given_;
        fill_in(start);
        seen_.insert(layout_flags(start));
        tried_.push_back(
            *judge(start, workload_, cluster_));  // what is wrong with the flags as given is the user's to hear
        for (std::set<std::string> climbed;;) {
            const auto end = tried_.begin() + std::min(climbers, tried_.size());
            const auto next =
                std::find_if(tried_.begin(), end, [&](const Candidate& c) { return climbed.insert(c.flags).second; });
            if (next == end) break;
            try_all(neighbours_of(next->settings), std::max(count, climbers));
            if (log::on_terminal()) log::progress(fmt::format("tried {}", count_of(std::ssize(seen_), "layout")));
        }
        log::end_progress();
        if (!tried_[0].fits) return {tried_[0]};
        std::erase_if(tried_, [](const Candidate& c) { return !c.fits; });
        tried_.resize(std::min(count, tried_.size()));
        if (cluster_.ranks > most_ranks_timed) return tried_;
        for (Candidate& candidate : tried_) time_on_all_ranks(candidate, workload_, cluster_, threads_);
        std::stable_sort(tried_.begin(), tried_.end(), is_better);
        return tried_;
    }

private:
    // Gives the ranks that are left to FSDP, or if that is fixed, to dp. False if they do not come out even.
    bool fill_in(LayoutSettings& settings) const {
        const double others = 1.0 * settings.cp * settings.tp * settings.pp;
        const auto left = [&](int64_t taken) { return std::max<int64_t>(1, ranks_ / (others * taken)); };
        if (!given_.fsdp) settings.fsdp = left(settings.dp);
        if (given_.fsdp && given_.dp == 1) settings.dp = left(*given_.fsdp);
        if (settings.pp == 1) settings.pp_schedule = given_.pp_schedule;
        return others * settings.dp * *settings.fsdp == ranks_;
    }

    std::vector<LayoutSettings> neighbours_of(const LayoutSettings& from) {
        std::vector<LayoutSettings> list;
        const auto offer = [&](LayoutSettings settings) {
            if (fill_in(settings) && seen_.insert(layout_flags(settings)).second) list.push_back(std::move(settings));
        };
        const auto vary = [&]<class T>(const LayoutSettings& base, T LayoutSettings::*field,
                                       const std::vector<T>& values) {
            if (given_.*field != usual_layout.*field) return;
            LayoutSettings settings = base;
            for (const T& value : values) {
                settings.*field = value;
                offer(settings);
            }
        };
        const auto divisors = [&](int64_t most) {
            std::vector<int64_t> values;
            for (int64_t value = 1; value <= std::min(most, ranks_); value++) {
                if (ranks_ % value == 0) values.push_back(value);
            }
            return values;
        };
        const DecoderConfig& decoder = workload_.spec.config.decoder;
        const bool has_images = std::any_of(workload_.samples.begin(), workload_.samples.end(),
                                            [](const SampleShape& sample) { return !sample.images.empty(); });
        vary(from, &LayoutSettings::dp, divisors(ranks_));
        vary(from, &LayoutSettings::tp, divisors(cluster_.ranks_per_host));
        vary(from, &LayoutSettings::cp, divisors(decoder.heads));
        vary(from, &LayoutSettings::pp, divisors(most_stages));
        vary(from, &LayoutSettings::ep, divisors(decoder.experts ? decoder.experts->count : 1));
        vary(from, &LayoutSettings::vision_tp, divisors(has_images ? cluster_.ranks_per_host : 1));
        vary(from, &LayoutSettings::pp_schedule,
             {Schedule::one_f_one_b, Schedule::interleaved, Schedule::zero_bubble_v});
        vary(from, &LayoutSettings::recompute, {std::nullopt, Recompute::selective, Recompute::full});
        vary(from, &LayoutSettings::keep_weights, {false, true});
        if (cluster_.hardware.backend == Backend::cuda)
            vary(from, &LayoutSettings::offload, {Offload::none, Offload::optimizer, Offload::all});

        // A pipeline has many micro-batches, and seldom pays if it gathers its weights for each.
        LayoutSettings keeping = from;
        keeping.keep_weights = true;
        vary(keeping, &LayoutSettings::pp, divisors(most_stages));
        return list;
    }

    void try_all(const std::vector<LayoutSettings>& list, size_t places) {
        std::optional<double> to_beat;
        if (tried_.size() >= places && tried_[places - 1].fits) to_beat = tried_[places - 1].seconds;
        const auto judge_if_possible = [&](int64_t index) -> std::optional<Candidate> {
            try {
                return judge(list[index], workload_, cluster_, to_beat);
            } catch (const InputError&) {
                return std::nullopt;
            }
        };
        for (std::optional<Candidate>& candidate : map_on_threads(std::ssize(list), threads_, judge_if_possible)) {
            if (candidate) tried_.push_back(std::move(*candidate));
        }
        std::stable_sort(tried_.begin(), tried_.end(), is_better);
        // The best with each set of degrees stands for them all, or its variants would fill the list.
        std::set<std::array<int64_t, 5>> degrees;
        std::vector<Candidate> kept;
        for (Candidate& candidate : tried_) {
            const LayoutSettings& o = candidate.settings;
            if (degrees.insert({o.dp, o.cp, o.tp, o.pp, o.ep}).second) kept.push_back(std::move(candidate));
        }
        tried_ = std::move(kept);
    }

    const LayoutSettings& given_;
    const Workload& workload_;
    const Cluster& cluster_;
    int threads_;
    int64_t ranks_ = 0;  // of the decoder
    std::set<std::string> seen_;
    std::vector<Candidate> tried_;  // the best first
};

// More ranks take the layout that came nearest, as long as doubling its shards helps.
std::optional<Candidate> on_more_ranks(LayoutSettings settings, const Workload& workload, Cluster& cluster) {
    settings.offload = usual_layout.offload;
    Candidate best = *judge(settings, workload, cluster);
    while ((cluster.ranks *= 2) <= most_ranks_advised) {
        *settings.fsdp *= 2;
        const int64_t before = std::exchange(best, *judge(settings, workload, cluster)).peak_bytes;
        if (best.fits) return best;
        if (best.peak_bytes > before - before / 16) break;
    }
    return std::nullopt;
}

// In the layout of `settings`, with as little offloaded as will do.
std::optional<Candidate> judge_saving(LayoutSettings settings, const std::string& flags, Workload workload,
                                      const Cluster& cluster) {
    const ModelSettings& model = workload.model;
    if (workload.spec.tuning.adapted.empty()) workload.spec.tuning = choose_tuning(model, workload.spec);
    workload.spec.tuning.quantize = model.tuning.quantize;
    for (const Offload offload : {Offload::none, Offload::all}) {
        settings.offload = offload;
        Candidate candidate = *judge(settings, workload, cluster);
        if (!candidate.fits) continue;
        candidate.flags = candidate.flags == "--fsdp 1" ? flags : candidate.flags + " " + flags;
        candidate.changes_results = true;
        return candidate;
    }
    return std::nullopt;
}

}  // namespace

std::string Candidate::memory() const {
    return format_bytes(peak_bytes) +
           (host_bytes > 0 ? fmt::format(" and {} of the host's", format_bytes(host_bytes)) : "");
}

std::vector<Candidate> search_layouts(const LayoutSettings& settings, const Workload& workload, const Cluster& cluster,
                                      int threads, int count) {
    return Search(settings, workload, cluster, threads).best(count);
}

std::vector<Candidate> search_savings(const Candidate& best, const Workload& workload, const Cluster& cluster) {
    std::vector<Candidate> found;
    const auto is_enough = [&] { return !found.empty() && found.back().host_bytes == 0; };
    if ((best.fits && best.host_bytes == 0) || workload.spec.config.recommender) return found;
    Workload saving = workload;
    TuningSettings& asked = saving.model.tuning;
    std::string flags;
    const auto offer = [&](const std::string& flag) {
        flags += (flags.empty() ? "" : " ") + flag;
        if (auto candidate = judge_saving(best.settings, flags, saving, cluster))
            found.push_back(std::move(*candidate));
    };
    const Tuning& tuning = workload.spec.tuning;
    if (!can_quantize(workload.spec)) {
        if (best.fits || saving.model.from_scratch || asked.has_lora()) return found;
        asked.lora_rank = 16;
        asked.lr_scale.clear();  // it changes no memory, and may name a part that LoRA leaves alone
        offer("--lora-rank 16");
    }
    if (is_enough() || tuning.quantize != Quantize::none) return found;
    asked.quantize = Quantize::nf4;
    offer("--quantize nf4");
    return found;
}

std::string what_would_fit(const LayoutSettings& given, const Workload& workload, Cluster cluster, int threads) {
    const auto flags_for = [&](const Candidate& found) {
        return found.flags + (given.recompute && !found.settings.recompute ? " --recompute auto" : "") +
               (given.offload != Offload::none && found.settings.offload == Offload::none ? " --offload none" : "");
    };
    const LayoutSettings settings{
        .replicate_below = given.replicate_below, .replicate = given.replicate, .shard = given.shard};
    const Candidate best = search_layouts(settings, workload, cluster, threads, 1)[0];
    const std::vector<Candidate> savings = search_savings(best, workload, cluster);
    std::vector<std::string> lines;
    if (best.fits) {
        lines.push_back(
            fmt::format("It would fit, in {}, with these layout flags: {}", best.memory(), flags_for(best)));
    } else if (const std::optional<Candidate> wider = on_more_ranks(best.settings, workload, cluster)) {
        lines.push_back(fmt::format("It would fit, in {}, on {} with as much memory each, and these layout flags: {}",
                                    wider->memory(), count_of(cluster.ranks, "rank"), flags_for(*wider)));
    }
    for (const Candidate& saving : savings) {
        lines.push_back(fmt::format("It would fit here, in {}, with these flags, which change the results: {}",
                                    saving.memory(), flags_for(saving)));
    }
    return fmt::to_string(fmt::join(lines, "\n"));
}

// The speeds only put the layouts that fit in order, so usual ones will do.
std::string what_would_fit(Settings run, DType dtype, const Machine& machine) {
    run.model.dtype = dtype;
    const Workload workload(run);
    const bool on_gpu = machine.device->backend() == Backend::cuda;
    Hardware hardware = on_gpu ? usual_gpu.hardware(dtype) : usual_cpu(dtype, machine.share.threads);
    hardware.memory_bytes = machine.device->arena().capacity();
    hardware.host_memory_bytes = machine.offload_bytes;
    const std::vector<std::string>& hosts = machine.hosts;
    const Cluster cluster{hardware, machine.transport, static_cast<int>(hosts.size()),
                          static_cast<int>(std::ranges::count(hosts, hosts[0]))};
    return what_would_fit(run.layout, workload, cluster, machine.share.threads);
}

}  // namespace titanite
