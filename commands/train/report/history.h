// A run's metrics as curves over its steps, for the summary and the report.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/json.h"

namespace titanite {

// metrics.jsonl has a line for each step and no other. So the evaluation before step 1 is on that step's line, with
// this before its keys.
inline const std::string initial_prefix = "initial_";
inline const std::string eval_prefix = "eval_";

// A resumed run may evaluate on other data. Then this key changes, and the earlier evaluations are forgotten.
inline const std::string held_out_key = "held_out_checksum";

struct Point {
    int64_t step;
    double value;
};
using Curve = std::vector<Point>;

Point lowest_of(const Curve& curve);  // of equal ones the latest, whose weights are the likeliest to be there

class History {
public:
    static History read(const fs::path& metrics);
    void add(const Json& line);

    // By the keys of metrics.jsonl. What came before step 1 is at step 0, and what is not finite is left out.
    const std::map<std::string, Curve>& curves() const { return curves_; }
    const Curve& curve(const std::string& key) const;  // empty if there is none
    double sum(const std::string& key) const;

private:
    std::map<std::string, Curve> curves_;
};

// For people: "eval token accuracy", and "41.5%".
std::string title_of(std::string key);
std::string format_figure(const std::string& key, double value);

}  // namespace titanite
