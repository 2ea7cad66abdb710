#include "parallel/layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "core/extent.h"

namespace titanite {

const char* name_of(Tower tower) { return std::array{"embedding", "vision", "decoder"}[static_cast<int>(tower)]; }

int Layout::ranks() const {
    int count = size_of(Tower::decoder);
    for (const std::vector<int>& list : lists) {
        for (const int rank : list) count = std::max(count, rank + 1);
    }
    return count;
}

bool Layout::any_placed() const {
    return std::any_of(towers.begin(), towers.end(), [&](Tower tower) { return is_placed(tower); });
}

int Layout::size_of(Tower tower) const {
    if (tower == Tower::decoder) return pipeline.stages * stage_ranks();
    return is_placed(tower) ? static_cast<int>(list_of(tower).size()) : stage_ranks();
}

int Layout::rank_at(Tower tower, int place) const {
    const std::vector<int>& list = list_of(placement_of(tower));
    return list.empty() ? place : list[place];
}

int Layout::place_of(Tower tower, int rank) const {
    const std::vector<int>& list = list_of(placement_of(tower));
    const int place = list.empty() ? rank : static_cast<int>(std::find(list.begin(), list.end(), rank) - list.begin());
    return place < size_of(tower) ? place : -1;
}

bool Layout::works_ahead(Tower tower) const {
    return std::any_of(list_of(tower).begin(), list_of(tower).end(), [&](int rank) { return stage_of(rank) != 0; });
}

int Layout::stage_of(int rank) const {
    const int place = place_of(Tower::decoder, rank);
    return place < 0 ? -1 : place / stage_ranks();
}

int Layout::data_rank_of(int rank) const {
    const int place = place_of(Tower::decoder, rank);
    return place < 0 ? -1 : place % stage_ranks() / sharing_ranks();
}

bool Layout::reads_data(int rank) const {
    return has(Tower::embedding, rank) || (with_vision && has(Tower::vision, rank)) || has_head(rank);
}

std::string Layout::role_of(int rank) const {
    const std::string stage = pipeline.stages > 1 ? fmt::format("stage {}", stage_of(rank)) : "";
    if (!any_placed()) return stage.empty() ? "all" : stage;
    std::vector<std::string> names;
    for (const Tower tower : towers) {
        if (has(tower, rank) && (with_vision || tower != Tower::vision)) names.emplace_back(name_of(tower));
    }
    if (has(Tower::decoder, rank) && !stage.empty()) names.back() += " " + stage;
    return fmt::to_string(fmt::join(names, "+"));
}

std::pair<bool, int> Layout::distance(int from, int to) const {
    return {!hosts.empty() && hosts[from] != hosts[to], std::abs(from - to)};
}

std::vector<int> Layout::source_ranks(Tower tower) const {
    struct Host {
        std::map<int, int> clients, source_ranks;  // places, by rank
    };
    std::map<int, Host> by_host;
    const auto host_of = [&](int rank) -> Host& { return by_host[hosts.empty() ? 0 : hosts[rank]]; };
    for (int place = 0; place < stage_ranks(); place++) {
        const int rank = rank_at(Tower::decoder, place);
        host_of(rank).clients[rank] = place;
    }
    for (int place = 0; place < size_of(tower); place++) {
        const int rank = rank_at(tower, place);
        host_of(rank).source_ranks[rank] = place;
    }

    std::vector<int> source_of(stage_ranks(), -1);
    std::vector<int> load(size_of(tower));
    const auto serve = [&](int client, int source) { load[source_of[client] = source]++; };
    for (auto& [number, host] : by_host) {
        if (host.source_ranks.empty()) continue;
        const Cuts shares = Cuts::even(std::ssize(host.clients), static_cast<int>(host.source_ranks.size()));
        for (const auto& [rank, source] : host.source_ranks) {
            if (const auto itself = host.clients.extract(rank)) serve(itself.mapped(), source);
        }
        int share = 0;
        for (const auto& [rank, source] : host.source_ranks) {
            for (; load[source] < shares[share].count && !host.clients.empty();
                 host.clients.erase(host.clients.begin()))
                serve(host.clients.begin()->second, source);
            share++;
        }
    }
    std::vector<int> places(load.size());
    std::iota(places.begin(), places.end(), 0);
    for (int client = 0; client < stage_ranks(); client++) {
        if (source_of[client] >= 0) continue;
        const auto cost = [&](int source) {
            return std::pair(load[source], distance(rank_at(Tower::decoder, client), rank_at(tower, source)));
        };
        serve(client, *std::min_element(places.begin(), places.end(), [&](int a, int b) { return cost(a) < cost(b); }));
    }
    return source_of;
}

}  // namespace titanite
