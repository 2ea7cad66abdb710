#include "commands/setup/recommender_setup.h"

#include "commands/flags/flags.h"
#include "data/files/json_text.h"
#include "model/io/folder.h"
#include "model/recommender/presets.h"
#include "parallel/param.h"

namespace titanite {
namespace {

constexpr double recommender_lr = 0.005;  // MLPerf's
constexpr int64_t samples_measured = 1024;

// What is wrong with the folder is reported when the model is read.
std::optional<RecommenderConfig> find_recommender(const std::string& model) {
    try {
        const JsonConfig file = is_absent(model) && is_recommender_preset(model)
                                    ? JsonConfig(recommender_preset(model), "")
                                    : JsonConfig(find_model_folder(model) / "config.json");
        if (file.get<std::string>("model_type") == RecommenderConfig::model_type) return RecommenderConfig::read(file);
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch)
    }
    return std::nullopt;
}

// A flag that is added later is refused until it is listed here.
bool suits_recommender(const Flag& flag, OptimizerKind optimizer) {
    constexpr std::array groups{"Recommenders", "Checkpoints", "Batches", "The step's graph",
                                "The machine to plan for"};
    constexpr std::array names{
        "model",      "init",        "data",         "data-weights", "columns",    "bad-samples",   "out",
        "steps",      "epochs",      "lr",           "lr-schedule",  "min-lr",     "warmup-steps",  "decay-steps",
        "optimizer",  "adagrad-eps", "weight-decay", "grad-clip",    "recompute",  "save-dtype",    "eval-data",
        "eval-split", "eval-every",  "dp",           "fsdp",         "place",      "fsdp-weights",  "replicate-below",
        "replicate",  "shard",       "device",       "threads",      "max-memory", "deterministic", "transport",
        "timeout",    "dtype",       "seed",         "profile",      "no-check",   "json",          "auto",
        "every-rank"};
    constexpr std::array adamw_names{"beta1", "beta2", "adam-eps"};
    if (flag.name == "reference") return true;  // any run's config sets it, and only --loss dpo lets a user
    return std::ranges::any_of(groups, [&](const char* group) { return flag.group.starts_with(group); }) ||
           std::ranges::count(names, flag.name) > 0 ||
           (optimizer == OptimizerKind::adamw && std::ranges::count(adamw_names, flag.name) > 0);
}

void refuse_other_flags(Settings& settings, const RecommenderConfig& config) {
    const OptimizerKind optimizer = settings.model.optimizer.value_or(OptimizerKind::adagrad);
    if (optimizer == OptimizerKind::muon)
        throw InputError("--optimizer muon is not implemented for a recommender; use adagrad or adamw");
    Settings untouched;
    const std::vector<Flag> usual = flags_of(untouched);
    const std::vector<Flag> flags = flags_of(settings);
    for (size_t i = 0; i < flags.size(); i++) {
        const Flag& flag = flags[i];
        if (!flag.belongs_to(settings.command) || flag.words() == usual[i].words() ||
            suits_recommender(flag, optimizer))
            continue;
        throw InputError("--{} does not apply to a recommender{}, and {} is one; leave the flag out", flag.name,
                         suits_recommender(flag, OptimizerKind::adamw) ? " under Adagrad" : "", settings.model.name);
    }
    for (const auto& [flag, globs] :
         {std::pair{"replicate", settings.layout.replicate}, {"shard", settings.layout.shard}}) {
        for (const std::string& glob : globs) {
            const auto matches = [&](const TableConfig& table) { return name_matches(glob, table.tensor_name()); };
            if (std::ranges::any_of(config.tables, matches))
                throw InputError("--{} {} matches a table, but is for dense tensors; tables go by --shard-table", flag,
                                 excerpt(glob));
        }
    }
}

void apply_shard_table(const std::string& word, std::vector<TableConfig>& tables) {
    constexpr std::array shardings{Sharding::table, Sharding::row, Sharding::column, Sharding::replicate};
    const auto* sharding = std::ranges::find_if(
        shardings, [&](Sharding candidate) { return word.ends_with(std::string("=") + name_of(candidate)); });
    if (sharding == shardings.end())
        throw InputError("--shard-table {}: write GLOB=table, GLOB=row, GLOB=column or GLOB=replicate", excerpt(word));
    const std::string glob = word.substr(0, word.rfind('='));
    bool has_matched = false;
    for (TableConfig& table : tables) {
        if (!name_matches(glob, table.name)) continue;
        table.sharding = *sharding;
        has_matched = true;
    }
    if (!has_matched) {
        throw InputError("--shard-table {} matches no table. It must match a whole name, such as {}", excerpt(word),
                         excerpt(tables[0].name));
    }
}

}  // namespace

Settings with_recommender_defaults(Settings settings) {
    using enum Command;
    const std::optional<RecommenderConfig> config =
        settings.model.name.empty() ? std::nullopt : find_recommender(settings.model.name);
    if (!config) return settings;
    const Command command = settings.command;
    if (command == generate || command == inspect || command == prepare) {
        throw InputError("{} is for a language model, and {} is a recommender; `titanite eval` scores one",
                         command == generate  ? "generate"
                         : command == inspect ? "inspect"
                                              : "prepare",
                         settings.model.name);
    }
    refuse_other_flags(settings, *config);
    settings.model.optimizer = settings.model.optimizer.value_or(OptimizerKind::adagrad);
    settings.schedule.lr = settings.schedule.lr.value_or(recommender_lr);
    settings.optimizer.weight_decay = settings.optimizer.weight_decay.value_or(0);
    settings.optimizer.grad_clip = settings.optimizer.grad_clip.value_or(0);
    settings.optimizer.adagrad_eps = settings.optimizer.adagrad_eps.value_or(OptimizerOptions().adagrad_eps);
    settings.model.tables.row_wise = settings.model.tables.row_wise.value_or(true);
    return settings;
}

void apply_table_flags(const TableSettings& settings, std::optional<RecommenderConfig>& config) {
    if (!config) {
        if (!settings.row_wise && settings.shardings.empty()) return;
        throw InputError("--{} is for a recommender, and this model is not one",
                         settings.row_wise ? "table-optimizer" : "shard-table");
    }
    config->row_wise_adagrad = settings.row_wise.value_or(true);
    for (const std::string& word : settings.shardings) apply_shard_table(word, config->tables);
}

std::shared_ptr<FeatureRules> feature_rules(const RecommenderConfig& config, const fs::path& folder) {
    auto rules = std::make_shared<FeatureRules>(
        FeatureRules{.dense_features = config.dense_features, .criteo = CriteoNumbering::read(folder)});
    for (const TableConfig& table : config.tables) {
        rules->table_names.push_back(table.name);
        rules->table_rows.push_back(table.rows);
    }
    return rules;
}

// The samples are spread over the data, which may be sorted.
void measure_bags(RecommenderConfig& config, const Dataset& dataset) {
    std::vector<double> ids(config.tables.size());
    double samples = 0;
    const int64_t stride = divide_up(dataset.size(), samples_measured);
    for (int64_t index = 0; index < dataset.size(); index += stride) {
        try {
            std::ranges::transform(ids, dataset.read(index).features.lengths, ids.begin(), std::plus());
            samples++;
        } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): a bad record is reported in its turn
        }
    }
    if (std::ranges::max(ids) == 0) return;
    for (size_t table = 0; table < ids.size(); table++) config.tables[table].bag_size = ids[table] / samples;
}

}  // namespace titanite
