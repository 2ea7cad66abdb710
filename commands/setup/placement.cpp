#include "commands/setup/placement.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <sstream>

#include "core/error.h"
#include "core/text.h"
#include "parallel/trace/calls.h"

namespace titanite {
namespace {

// The towers whose lists name the rank.
std::string named_role(const Layout& layout, int rank) {
    std::vector<const char*> names;
    for (const Tower tower : towers) {
        if (std::count(layout.list_of(tower).begin(), layout.list_of(tower).end(), rank) > 0)
            names.push_back(name_of(tower));
    }
    return fmt::to_string(fmt::join(names, "+"));
}

std::vector<int> unnamed_ranks(const Layout& layout, int ranks) {
    std::vector<int> list;
    for (int rank = 0; rank < ranks; rank++) {
        if (named_role(layout, rank).empty()) list.push_back(rank);
    }
    return list;
}

// Adds to `list` as it goes, so that after an error the map can show what was understood.
void add_ranks(std::vector<int>& list, std::string text, int ranks) {
    std::erase(text, ' ');
    std::vector<bool> seen(ranks);
    std::istringstream items(text + ",");
    for (std::string item; std::getline(items, item, ',');) {
        std::istringstream in(item);
        const auto malformed = [&] {
            return InputError("\"{:.40}\" is not a rank or a range; write 0,4,8,12 or 0-3 or 0-15:4", item);
        };
        const auto number = [&] {
            int value = 0;
            if (std::isdigit(in.peek()) == 0 || !(in >> value)) throw malformed();
            return value;
        };
        const auto follows = [&](char mark) { return !in.eof() && in.peek() == mark && in.ignore(); };
        const int first = number();
        const int last = follows('-') ? number() : first;
        const int stride = follows(':') ? number() : 1;
        if (!in.eof() || stride == 0) throw malformed();
        for (int64_t step = 0; step <= std::abs(last - first); step += stride) {
            const auto rank = static_cast<int>(first <= last ? first + step : first - step);
            if (rank >= ranks)
                throw InputError("rank {} is out of range: this job has {}", rank, count_of(ranks, "rank"));
            if (seen[rank]) throw InputError("rank {} is repeated", rank);
            seen[rank] = true;
            list.push_back(rank);
        }
    }
}

void place_tower(Layout& layout, std::string place, int ranks) {
    if (place.starts_with("sparse=")) place.replace(0, place.find('='), name_of(Tower::embedding));
    if (place.starts_with("dense=")) place.replace(0, place.find('='), name_of(Tower::decoder));
    const auto* tower = std::find_if(towers.begin(), towers.end(), [&](Tower candidate) {
        return place.starts_with(name_of(candidate) + std::string("="));
    });
    if (tower == towers.end())
        throw InputError("write embedding=RANKS, vision=RANKS or decoder=RANKS; or sparse=RANKS or dense=RANKS");
    if (layout.is_placed(*tower)) throw InputError("that tower is placed twice");
    if (*tower == Tower::vision && !layout.with_vision) throw InputError("this model has no vision tower");
    add_ranks(layout.lists[tower - towers.begin()], place.substr(place.find('=') + 1), ranks);
}

}  // namespace

std::vector<int> parse_ranks(const std::string& text, int ranks) {
    std::vector<int> list;
    add_ranks(list, text, ranks);
    return list;
}

Layout place_towers(const std::vector<std::string>& places, const std::vector<std::string>& hosts, bool with_vision) {
    Layout layout{.with_vision = with_vision};
    const auto ranks = static_cast<int>(hosts.size());
    std::map<std::string, int> numbers;
    for (const std::string& host : hosts) layout.hosts.push_back(numbers.emplace(host, numbers.size()).first->second);
    if (places.empty()) return layout;

    const auto refuse = [&](const std::string& problem) {
        throw InputError("{}\nSo far the map is:\n{}", problem, map_of_ranks(layout, hosts, false));
    };
    for (const std::string& place : places) {
        try {
            place_tower(layout, place, ranks);
        } catch (const InputError& error) {
            refuse(fmt::format("--place {:.200}: {}", place, error.what()));
        }
    }
    const std::vector<int> left = unnamed_ranks(layout, ranks);
    if (!layout.is_placed(Tower::decoder)) {
        if (left.empty())
            refuse("--place leaves no rank for the decoder. To let it share some, add --place decoder=RANKS");
        layout.lists[static_cast<int>(Tower::decoder)] = left;
    } else if (!left.empty()) {
        refuse(fmt::format("--place leaves rank{} {} without a role. Add to a list, or start fewer ranks",
                           left.size() > 1 ? "s" : "", list_ranks(left)));
    }
    return layout;
}

std::string map_of_ranks(const Layout& layout, const std::vector<std::string>& hosts, bool staged) {
    using Roles = std::vector<std::pair<std::string, std::vector<int>>>;
    std::vector<std::pair<std::string, Roles>> by_host;
    const auto entry = [](auto& list, const std::string& name) -> auto& {  // in order of first appearance
        const auto found =
            std::find_if(list.rbegin(), list.rend(), [&](const auto& item) { return item.first == name; });
        if (found != list.rend()) return found->second;
        list.push_back({name, {}});
        return list.back().second;
    };
    for (int rank = 0; rank < std::ssize(hosts); rank++) {
        const std::string role = staged ? layout.role_of(rank) : named_role(layout, rank);
        entry(entry(by_host, hosts[rank]), role.empty() ? "no role" : role).push_back(rank);
    }
    std::vector<std::string> lines;
    for (const auto& [host, roles] : by_host) {
        std::vector<std::string> parts;
        for (const auto& [role, ranks] : roles) parts.push_back(fmt::format("{} [{}]", role, list_ranks(ranks)));
        lines.push_back(fmt::format("  {}: {}", host, fmt::join(parts, ", ")));
    }
    return fmt::to_string(fmt::join(lines, "\n"));
}

}  // namespace titanite
