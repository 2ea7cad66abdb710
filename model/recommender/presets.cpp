#include "model/recommender/presets.h"

#include "model/recommender/config.h"

namespace titanite {

Json recommender_preset(std::string_view name) {
    // MLPerf's DLRM-DCNv2: each table's rows, and the size of its bags.
    constexpr std::pair<int64_t, int> mlperf_tables[]{
        {40000000, 3},  {39060, 2},   {17295, 1},    {7424, 2},    {20265, 6},  {3, 1},         {7122, 1},
        {1543, 1},      {63, 1},      {40000000, 7}, {3067956, 3}, {405282, 8}, {10, 1},        {2209, 6},
        {11938, 9},     {155, 5},     {4, 1},        {976, 1},     {14, 1},     {40000000, 12}, {40000000, 100},
        {40000000, 27}, {590152, 10}, {12973, 3},    {108, 1},     {36, 1}};
    const bool is_tiny = name == "tiny-dlrm";
    Json config{{"model_type", RecommenderConfig::model_type}, {"dense_features", 13}};
    if (is_tiny) {
        config.update(
            {{"embedding_dim", 16}, {"dense_layers", {64, 16}}, {"over_layers", {128, 64, 1}}, {"interaction", "dot"}});
    } else {
        config.update({{"embedding_dim", 128},
                       {"dense_layers", {512, 256, 128}},
                       {"over_layers", {1024, 1024, 512, 256, 1}},
                       {"interaction", "cross"},
                       {"cross_layers", 3},
                       {"cross_rank", 512}});
    }
    Json tables = Json::array();
    for (const auto& [rows, bag_size] : mlperf_tables) {
        Json table{{"name", fmt::format("t_cat_{}", tables.size())},
                   {"rows", is_tiny ? std::min<int64_t>(rows, 10000) : rows}};
        if (!is_tiny) table["bag_size"] = bag_size;
        tables.push_back(table);
    }
    config["tables"] = tables;
    return config;
}

}  // namespace titanite
