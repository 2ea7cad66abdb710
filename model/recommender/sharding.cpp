#include "model/recommender/sharding.h"

#include <numeric>

#include "core/text.h"
#include "parallel/mesh.h"

namespace titanite {
namespace {

constexpr double tolerated_load = 1.25;  // of the busiest member, over an even share
constexpr int64_t few_rows_each = 64;    // among fewer, a hot row would unbalance the members

// A table's pooled vectors go to their samples' ranks, and their gradients come back. Its copies' all-reduce moves its
// own size twice instead, in numbers that are twice as wide as bf16.
bool is_cheaper_to_copy(const TableConfig& table, int64_t batch_size, int members) {
    return members > 1 && 2 * table.rows * members <= batch_size;
}

}  // namespace

// A whole table sends the fewest bytes, since one that is split by rows has every member send something for each
// sample. So a table is split only if its look-ups alone would overload a member, or memory cannot be dealt out evenly
// without.
ShardingPlan::ShardingPlan(const RecommenderConfig& config, int members) : config_(config), members_(members) {
    for (const TableConfig& table : config.tables) {
        all_rows_ += static_cast<double>(table.rows);
        all_lookups_ += table.bag_size + 1;
        const bool copies = is_cheaper_to_copy(table, config.batch_size, members);
        places_.push_back({table.sharding.value_or(copies ? Sharding::replicate : Sharding::table)});
    }
    std::vector<int> heaviest_first(places_.size());
    std::iota(heaviest_first.begin(), heaviest_first.end(), 0);
    std::ranges::stable_sort(heaviest_first, std::greater(), [&](int table) { return load_of(table).heavier(); });

    std::vector<int> open = heaviest_first;
    std::erase_if(open, [&](int table) { return sharding(table) != Sharding::table || config.tables[table].sharding; });
    std::ranges::stable_sort(open, std::greater(), [&](int table) { return config.tables[table].rows; });
    for (const int table : open) {
        if (members * load_of(table).lookups > tolerated_load) split(table);
    }
    place_whole_tables(heaviest_first);
    for (const int table : open) {
        const auto [emptiest, fullest] = std::ranges::minmax(loads_, {}, &Load::memory);
        const double excess = fullest.memory - std::max(1.0 / members, emptiest.memory);  // copies add to all
        if (members * std::min(excess, load_of(table).memory) <= tolerated_load - 1) break;
        split(table);
        place_whole_tables(heaviest_first);
    }
}

void ShardingPlan::split(int table) {
    const bool is_short = config_.tables[table].rows < few_rows_each * members_ && config_.width >= members_;
    places_[table].sharding = is_short ? Sharding::column : Sharding::row;
}

// Besides its look-ups, each bag is written once.
ShardingPlan::Load ShardingPlan::load_of(int table) const {
    const TableConfig& facts = config_.tables[table];
    return {static_cast<double>(facts.rows) / all_rows_, (facts.bag_size + 1) / all_lookups_};
}

// On top of the split tables and the copies, each goes to the member that has least of what it needs most.
void ShardingPlan::place_whole_tables(const std::vector<int>& heaviest_first) {
    Load shared;
    for (const int table : heaviest_first) {
        if (sharding(table) == Sharding::table) continue;
        shared.memory += load_of(table).memory / (sharding(table) == Sharding::replicate ? 1 : members_);
        shared.lookups += load_of(table).lookups / members_;
    }
    loads_.assign(members_, shared);
    for (const int table : heaviest_first) {
        if (sharding(table) != Sharding::table) continue;
        const Load added = load_of(table);
        const auto best = std::ranges::min_element(
            loads_, {}, [&](const Load& load) { return load.memory * added.memory + load.lookups * added.lookups; });
        *best = {best->memory + added.memory, best->lookups + added.lookups};
        places_[table].owner = static_cast<int>(best - loads_.begin());
    }
}

Extent ShardingPlan::rows(int table, int member) const {
    const int64_t all = config_.tables[table].rows;
    if (sharding(table) != Sharding::row) return {0, has(table, member) ? all : 0};
    return Extent{member, 1}.times(divide_up(all, members_)).within({0, all});
}

Extent ShardingPlan::columns(Sharding sharding, int member) const {
    return sharding == Sharding::column ? share_of(config_.width, members_, member) : Extent{0, config_.width};
}

std::string ShardingPlan::describe(const std::vector<int>& ranks) const {
    size_t longest_name = 0;
    for (const TableConfig& table : config_.tables) longest_name = std::max(longest_name, table.name.size());
    std::string text;
    for (size_t number = 0; number < places_.size(); number++) {
        const TableConfig& table = config_.tables[number];
        const auto [how, owner] = places_[number];
        text += fmt::format("  {:{}}  {:>11} rows  {:>10}  {:5.1f} ids a bag  {}{}{}\n", printable(table.name),
                            longest_name, format_count(table.rows), format_bytes(4 * table.rows * config_.width),
                            table.bag_size, name_of(how),
                            how == Sharding::table ? fmt::format(", on rank {}", ranks[owner]) : "",
                            table.sharding ? " (--shard-table)" : "");
    }
    return text + fmt::format(
                      "  the most that a rank has is {:.2f} times an even share of the memory, and {:.2f} times "
                      "one of the look-ups",
                      members_ * std::ranges::max(loads_, {}, &Load::memory).memory,
                      members_ * std::ranges::max(loads_, {}, &Load::lookups).lookups);
}

}  // namespace titanite
