// Writes a step's graphs into a folder, for programs, Graphviz, Perfetto and simulators. docs/graphs.md has the
// formats.
#pragma once

#include <map>

#include "core/files.h"
#include "parallel/trace/graph.h"

namespace titanite {

// It takes one rank's graph at a time, so that a large job's need not all be in memory.
class GraphFiles {
public:
    // Makes the folder, and clears it of an earlier graph.
    explicit GraphFiles(fs::path folder);

    void add(const Graph& graph);
    void finish();

private:
    fs::path folder_;
    File timeline_;
    std::map<std::vector<int>, int> group_numbers_;  // from 1, over all ranks
};

// For sending a graph to the rank that writes.
std::string serialize(const Graph& graph);
Graph deserialize_graph(const std::string& bytes);

// In Graphviz's language.
std::string draw(const Graph& graph);

}  // namespace titanite
