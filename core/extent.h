// Runs of rows, columns or elements, and cutting a whole into such runs.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace titanite {

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// [first, first + count)
struct Extent {
    int64_t first = 0;
    int64_t count = 0;

    int64_t end() const { return first + count; }
    Extent times(int64_t factor) const { return {first * factor, count * factor}; }

    // The part of this that lies inside `other`, counted from the start of `other`.
    Extent within(Extent other) const {
        const int64_t start = std::clamp<int64_t>(first - other.first, 0, other.count);
        return {start, std::clamp<int64_t>(end() - other.first, 0, other.count) - start};
    }
};

// Consecutive parts, which may differ in size or be empty. Nothing is padded, so no size need divide another.
struct Cuts {
    static Cuts even(int64_t total, int parts) {
        Cuts cuts;
        for (int part = 1; part <= parts; part++) cuts.bounds.push_back(total * part / parts);
        return cuts;
    }

    // Parts of one size, but for the last ones, which are short or empty. Collectives take these without a copy.
    static Cuts chunks(int64_t total, int parts) {
        Cuts cuts;
        for (int part = 1; part <= parts; part++)
            cuts.bounds.push_back(std::min(total, part * divide_up(total, parts)));
        return cuts;
    }

    int size() const { return static_cast<int>(bounds.size()) - 1; }
    Extent operator[](int part) const { return {bounds[part], bounds[part + 1] - bounds[part]}; }
    int64_t total() const { return bounds.back(); }

    Cuts times(int64_t factor) const {
        Cuts cuts = *this;
        for (int64_t& bound : cuts.bounds) bound *= factor;
        return cuts;
    }

    // Each `count` parts as one; and the parts of one of those, counted from its start.
    Cuts joined(int count) const {
        Cuts cuts;
        for (size_t i = count; i < bounds.size(); i += count) cuts.bounds.push_back(bounds[i]);
        return cuts;
    }
    Cuts inside(int joined_part, int count) const {
        Cuts cuts;
        for (int i = 1; i <= count; i++)
            cuts.bounds.push_back(bounds[joined_part * count + i] - bounds[joined_part * count]);
        return cuts;
    }

    bool operator==(const Cuts&) const = default;

    std::vector<int64_t> bounds{0};
};

}  // namespace titanite
