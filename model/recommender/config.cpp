#include "model/recommender/config.h"

#include <array>
#include <set>

#include "core/json.h"

namespace titanite {
namespace {

constexpr int64_t most_tables = 2048;
constexpr int64_t widest_layer = 1 << 20;
constexpr int64_t widest_table = 4096;
constexpr int64_t most_table_rows = int64_t{1} << 38;

std::vector<TableConfig> read_tables(const JsonConfig& file) {
    const Json list = file.has("tables") ? file.json()["tables"] : Json();
    if (!list.is_array() || list.empty() || std::ssize(list) > most_tables ||
        !std::all_of(list.begin(), list.end(), [](const Json& table) { return table.is_object(); })) {
        throw InputError(R"({} must list from 1 to {} tables, as in [{{"name": "user", "rows": 1000}}])",
                         file.place("tables"), most_tables);
    }
    std::vector<TableConfig> tables;
    std::set<std::string> names;
    for (const Json& entry : list) {
        const JsonConfig table(entry, file.place(fmt::format("tables[{}].", tables.size())));
        const auto name = table.get<std::string>("name");
        if (name.empty() || name.find('.') != name.npos || !names.insert(name).second)
            throw InputError("{} must differ from the other tables', and have no dot", table.place("name"));
        table.allow_only("embedding_dim", {file.json()["embedding_dim"]});
        table.allow_only("pooling", {"sum"});
        tables.push_back({name, table.count("rows", most_table_rows), table.positive("bag_size", 1)});
        if (tables.back().bag_size > 1e5) throw InputError("{} may be at most 100000", table.place("bag_size"));
    }
    return tables;
}

std::vector<int64_t> read_layers(const JsonConfig& file, const std::string& key, size_t least, int64_t last) {
    auto layers = file.get<std::vector<int64_t>>(key);
    if (layers.size() < least || layers.back() != last || std::ranges::min(layers) < 1 ||
        std::ranges::max(layers) > widest_layer) {
        throw InputError("{} must give the outputs of {} or more layers, each from 1 to {}, and end with {}",
                         file.place(key), least, widest_layer, last);
    }
    return layers;
}

}  // namespace

const char* name_of(Sharding sharding) {
    return std::array{"table", "row", "column", "replicate"}[static_cast<int>(sharding)];
}

RecommenderConfig RecommenderConfig::read(const JsonConfig& file) {
    RecommenderConfig config;
    config.dense_features = file.count("dense_features", widest_layer);
    config.width = file.count("embedding_dim", widest_table);
    config.tables = read_tables(file);
    config.dense_layers = read_layers(file, "dense_layers", 1, config.width);
    config.over_layers = read_layers(file, "over_layers", 2, 1);
    file.allow_only("interaction", {"dot", "cross"});
    if (file.get<std::string>("interaction") == "dot") return config;
    config.interaction = Interaction::cross;
    config.cross_layers = file.count("cross_layers", 1024);
    config.cross_rank = file.count("cross_rank", widest_layer);
    return config;
}

int64_t RecommenderConfig::interaction_width() const {
    const int64_t count = std::ssize(tables);
    return width + (interaction == Interaction::dot ? count * (count + 1) / 2 : pooled_width());
}

double RecommenderConfig::ids_in_sample() const {
    double ids = 0;
    for (const TableConfig& table : tables) ids += table.bag_size;
    return ids;
}

}  // namespace titanite
