#include "commands/setup/choose_layout.h"

#include <fmt/format.h>

#include <cmath>
#include <regex>

#include "commands/setup/placement.h"
#include "core/text.h"
#include "model/io/slices.h"
#include "model/stages.h"

namespace titanite {
namespace {

const char* schedule_name(Schedule schedule) {
    return std::array{"gpipe", "1f1b", "interleaved", "zbv"}[static_cast<int>(schedule)];
}

// The flags that decide whether a layout is possible.
struct Degrees {
    int64_t dp, fsdp, cp, tp, pp, ep, vision_tp, chunks;
    Schedule schedule;
    int64_t vision_ranks = 0;  // if the ViT is placed

    std::vector<std::pair<const char*, int64_t>> named() const {
        return {{"dp", dp}, {"fsdp", fsdp},           {"cp", cp},           {"tp", tp}, {"pp", pp},
                {"ep", ep}, {"vision-tp", vision_tp}, {"pp-chunks", chunks}};
    }

    std::string flags() const {
        std::vector<std::string> words;
        for (const auto& [name, degree] : named()) {
            if (degree > 1) words.push_back(fmt::format("--{} {}", name, degree));
        }
        // With one chunk, the looped schedules give way to 1F1B.
        if (chunks > 1 || (schedule == Schedule::gpipe && pp > 1))
            words.push_back(fmt::format("--pp-schedule {}", schedule_name(schedule)));
        return words.empty() ? "no layout flags" : fmt::to_string(fmt::join(words, " "));
    }
};

// Empty if there is none. `ranks` are the decoder's.
std::string find_conflict(const Degrees& d, int ranks, const ModelConfig& config, bool placed = false,
                          bool planning = false) {
    const double needed = 1.0 * d.dp * d.fsdp * d.cp * d.tp * d.pp;
    if (needed != ranks && placed) {
        return fmt::format("{} needs {:.0f} ranks (dp x fsdp x cp x tp x pp), and --place gives the decoder {}",
                           d.flags(), needed, ranks);
    }
    if (needed != ranks) {
        const std::string way =
            planning ? fmt::format("pass --ranks {:.0f}", needed) : fmt::format("use `mpirun -np {:.0f}`", needed);
        return fmt::format("{} needs {:.0f} ranks (dp x fsdp x cp x tp x pp), and this job has {}; {}", d.flags(),
                           needed, ranks, way);
    }
    if (config.recommender)
        return d.dp * d.fsdp == ranks && d.ep * d.vision_tp * d.chunks == 1 ? ""
                                                                            : "a recommender has only --dp and --fsdp";
    const DecoderConfig& decoder = config.decoder;
    const int64_t stage = ranks / d.pp;
    if (decoder.heads % (d.tp * d.cp) != 0)
        return fmt::format("--tp {} x --cp {} must divide the model's {}", d.tp, d.cp,
                           count_of(decoder.heads, "query head"));
    if (decoder.delta_net && decoder.delta_net->key_heads % (d.tp * d.cp) != 0)
        return fmt::format("--tp {} x --cp {} must divide the delta net's {}", d.tp, d.cp,
                           count_of(decoder.delta_net->key_heads, "key head"));
    if (d.pp * d.chunks > decoder.layers) {
        return fmt::format("--pp {} x --pp-chunks {} needs a layer for each chunk, and the model has {}", d.pp,
                           d.chunks, decoder.layers);
    }
    if (d.ep > 1 && !decoder.experts) return fmt::format("--ep {} shares out experts, and this model has none", d.ep);
    if (d.ep > 1 && decoder.experts->count % d.ep != 0)
        return fmt::format("--ep {} must divide the model's {}", d.ep, count_of(decoder.experts->count, "expert"));
    if (stage % d.ep != 0)
        return fmt::format("--ep {} must divide a pipeline stage's {}", d.ep, count_of(stage, "rank"));
    if (d.vision_tp > 1 && !config.vision)
        return fmt::format("--vision-tp {} splits the ViT, and this model has none", d.vision_tp);
    if (d.vision_tp > 1 && config.vision->heads % d.vision_tp != 0)
        return fmt::format("--vision-tp {} must divide the ViT's {}", d.vision_tp,
                           count_of(config.vision->heads, "head"));
    if (d.vision_ranks % d.vision_tp != 0)
        return fmt::format("--vision-tp {} must divide the vision tower's {}", d.vision_tp,
                           count_of(d.vision_ranks, "rank"));
    if (d.vision_ranks == 0 && stage % d.vision_tp != 0)
        return fmt::format("--vision-tp {} must divide a pipeline stage's {}", d.vision_tp, count_of(stage, "rank"));
    return "";
}

// Tries the divisors of the ranks along each axis that was asked for. FSDP takes what is left.
std::vector<Degrees> workable_like(const Degrees& asked, int ranks, const ModelConfig& config) {
    std::vector<Degrees> list{{1, ranks, 1, 1, 1, 1, 1, 1, asked.schedule, asked.vision_ranks}};
    for (const auto axis : {&Degrees::tp, &Degrees::cp, &Degrees::pp, &Degrees::dp, &Degrees::ep, &Degrees::vision_tp,
                            &Degrees::chunks}) {
        const bool is_chunks = axis == &Degrees::chunks;
        const int64_t most = is_chunks ? std::min(asked.chunks, config.decoder.layers)
                             : axis == &Degrees::vision_tp && asked.vision_ranks > 0 ? asked.vision_ranks
                                                                                     : ranks;
        if (asked.*axis == 1) continue;
        for (Degrees d : std::vector(list)) {
            for (d.*axis = 2; d.*axis <= most; (d.*axis)++) {
                d.fsdp = ranks / (d.dp * d.cp * d.tp * d.pp);
                if ((is_chunks || most % (d.*axis) == 0) && find_conflict(d, ranks, config).empty()) list.push_back(d);
            }
        }
    }
    std::erase_if(list, [&](const Degrees& d) { return d.chunks > 1 && d.pp == 1 && asked.pp > 1; });
    return list;
}

std::string nearest_layouts(const Degrees& asked, int ranks, const ModelConfig& config) {
    const auto distance = [&, wanted = asked.named()](const Degrees& d) {
        const auto degrees = d.named();
        double sum = 0;  // FSDP counts for little, since it is mostly not chosen but left over
        for (size_t i = 0; i < degrees.size(); i++)
            sum += (i == 1 ? 0.1 : 1) * std::abs(std::log(1.0 * degrees[i].second / wanted[i].second));
        return sum;
    };
    std::vector<Degrees> list = workable_like(asked, ranks, config);
    std::stable_sort(list.begin(), list.end(), [&](const auto& a, const auto& b) { return distance(a) < distance(b); });
    std::string text =
        fmt::format("\nThe nearest layouts that work on {}, in place of all these flags:", count_of(ranks, "rank"));
    for (size_t i = 0; i < std::min<size_t>(list.size(), 3); i++) text += "\n  " + list[i].flags();
    return text;
}

int64_t parse_size(const std::string& text) {
    std::smatch match;
    if (!std::regex_match(text, match,
                          std::regex(R"((\d{1,12}(?:\.\d{1,12})?) ?(?:([kmg])(i?))?b?)", std::regex::icase)))
        throw InputError("--replicate-below must be a size such as 4096, 4MB or 4MiB, not \"{:.80}\"", text);
    const auto power =
        match[2].matched ? 1 + std::string("kmg").find(static_cast<char>(std::tolower(*match[2].first))) : 0;
    return static_cast<int64_t>(
        std::min(1e18, std::stod(match[1]) * std::pow(match[3].length() > 0 ? 1024 : 1000, power)));
}

void check_globs(const char* flag, const std::vector<std::string>& globs, const ModelSpec& spec) {
    if (globs.empty()) return;
    const std::vector<TensorSlice> tensors = all_tensors(spec, true);
    for (const std::string& glob : globs) {
        if (std::none_of(tensors.begin(), tensors.end(),
                         [&](const TensorSlice& slice) { return name_matches(glob, slice.name); })) {
            throw InputError("--{} \"{:.200}\" matches no tensor. It must match a whole name, such as {}", flag, glob,
                             tensors[tensors.size() * 2 / 3].name);
        }
    }
}

}  // namespace

std::vector<Recompute> recompute_choices(std::optional<Recompute> asked) {
    return asked ? std::vector{*asked} : std::vector{Recompute::none, Recompute::selective, Recompute::full};
}

Layout choose_layout(const LayoutSettings& settings, const ModelSpec& spec, const std::vector<std::string>& hosts,
                     bool planning) {
    auto ranks = static_cast<int>(hosts.size());
    Layout layout = place_towers(settings.place, hosts, spec.config.vision.has_value());
    layout.with_muon = spec.trained && spec.tuning.optimizer == OptimizerKind::muon;
    layout.with_tables = spec.config.recommender.has_value();
    if (layout.with_tables && settings.offload != Offload::none)
        throw InputError("--offload is not implemented for a recommender");
    const bool placed = layout.any_placed();
    if (placed) ranks = static_cast<int>(layout.list_of(Tower::decoder).size());

    const Schedule schedule = settings.pp_schedule;
    const int64_t usual_chunks = schedule == Schedule::interleaved || schedule == Schedule::zero_bubble_v ? 2 : 1;
    const int64_t chunks = settings.pp_chunks.value_or(usual_chunks);
    if (chunks != usual_chunks && schedule != Schedule::interleaved) {
        throw InputError(
            "--pp-schedule {} has {} a rank, not --pp-chunks {}; --pp-schedule interleaved takes any number",
            schedule_name(schedule), count_of(usual_chunks, "chunk"), chunks);
    }
    const double others = 1.0 * settings.dp * settings.cp * settings.tp * settings.pp;
    const int64_t fsdp = settings.fsdp.value_or(std::max<int64_t>(1, ranks / others));
    Degrees d{settings.dp,        fsdp,   settings.cp, settings.tp, settings.pp, settings.ep,
              settings.vision_tp, chunks, schedule};
    d.vision_ranks = std::ssize(layout.list_of(Tower::vision));
    const std::string conflict = find_conflict(d, ranks, spec.config, placed, planning);
    if (!conflict.empty()) {
        throw InputError("{}{}{}", conflict, nearest_layouts(d, ranks, spec.config),
                         placed ? "\nThe map is:\n" + map_of_ranks(layout, hosts, false) : "");
    }
    check_globs("replicate", settings.replicate, spec);
    check_globs("shard", settings.shard, spec);

    layout.dp = d.dp;
    layout.fsdp = d.fsdp;
    layout.cp = d.cp;
    layout.tp = d.tp;
    layout.ep = d.ep;
    layout.vision_tp = d.vision_tp;
    layout.pipeline = {static_cast<int>(d.pp), static_cast<int>(chunks), schedule};
    layout.recompute = recompute_choices(settings.recompute)[0];
    layout.offload = settings.offload;
    layout.keep_weights = settings.keep_weights;
    layout.replication = {.replicate = settings.replicate, .shard = settings.shard};
    if (!settings.replicate_below.empty()) layout.replication.below_bytes = parse_size(settings.replicate_below);
    return layout;
}

std::string describe(const Layout& layout, const ModelConfig& config) {
    const Pipeline& pipeline = layout.pipeline;
    std::string flags = Degrees{layout.dp,        layout.fsdp, layout.cp,        layout.tp,
                                pipeline.stages,  layout.ep,   layout.vision_tp, pipeline.chunks_per_stage,
                                pipeline.schedule}
                            .flags();
    if (pipeline.chunks() == 1) return flags;
    return fmt::format("{}, with {} layers in the chunks", flags, fmt::join(layers_in_chunks(config, layout), ", "));
}

}  // namespace titanite
