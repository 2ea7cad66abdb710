// Which ranks of the sparse tower have what of each table. A rank's place in that tower is its `member`.
//
//     table        one member has all of it
//     row          each has ⌈rows / members⌉ consecutive rows, of which the last may have fewer or none
//     column       each has some of the columns of every row
//     replicate    each has a copy
//
// The plan depends only on the config and the number of members, so all ranks come to the same one.
#pragma once

#include "core/extent.h"
#include "model/recommender/config.h"

namespace titanite {

class ShardingPlan {
public:
    // Chooses for each table that has no sharding of the user's. The config must outlive the plan.
    ShardingPlan(const RecommenderConfig& config, int members);

    int members() const { return members_; }
    Sharding sharding(int table) const { return places_[table].sharding; }
    bool has(int table, int member) const {
        return sharding(table) != Sharding::table || places_[table].owner == member;
    }

    // A member's rectangle of a table.
    Extent rows(int table, int member) const;
    Extent columns(Sharding sharding, int member) const;

    // A line for each table, and one for the balance. `ranks` are the members' in the job.
    std::string describe(const std::vector<int>& ranks) const;

private:
    struct TablePlace {
        Sharding sharding;
        int owner = 0;
    };
    // Of each member, as shares of what all have together.
    struct Load {
        double memory = 0;
        double lookups = 0;

        double heavier() const { return std::max(memory, lookups); }
    };

    Load load_of(int table) const;
    void split(int table);
    void place_whole_tables(const std::vector<int>& heaviest_first);

    const RecommenderConfig& config_;
    int members_;
    double all_rows_ = 0;
    double all_lookups_ = 0;
    std::vector<TablePlace> places_;
    std::vector<Load> loads_;
};

}  // namespace titanite
