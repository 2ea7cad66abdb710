// A recommender's architecture, from config.json, and what a run says of its tables.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace titanite {

class JsonConfig;

enum class Interaction { dot, cross };

// What a rank has of a table: all or none of it, some rows, some columns, or a copy.
enum class Sharding { table, row, column, replicate };
const char* name_of(Sharding sharding);

struct TableConfig {
    std::string name;
    int64_t rows = 0;
    double bag_size = 1;               // the mean length of its bags, for the planner; a run measures it in its data
    std::optional<Sharding> sharding;  // from --shard-table

    std::string tensor_name() const {
        return "sparse_arch.embedding_bag_collection.embedding_bags." + name + ".weight";
    }
};

struct RecommenderConfig {
    static constexpr const char* model_type = "dlrm";

    int64_t dense_features = 0;
    int64_t width = 0;                  // embedding_dim: D
    std::vector<TableConfig> tables;    // F of them
    std::vector<int64_t> dense_layers;  // the outputs of each layer of the bottom MLP; the last is D
    std::vector<int64_t> over_layers;   // and of the top MLP; the last is 1
    Interaction interaction = Interaction::dot;
    int64_t cross_layers = 0;
    int64_t cross_rank = 0;

    bool row_wise_adagrad = true;  // from --table-optimizer
    int64_t batch_size = 1;        // for the planner

    static RecommenderConfig read(const JsonConfig& file);

    int64_t pooled_width() const { return std::ssize(tables) * width; }
    int64_t interaction_width() const;  // of its output
    double ids_in_sample() const;       // on average
};

}  // namespace titanite
