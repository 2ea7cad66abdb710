// The operations behind the stand-in for NCCL: which ones are legal, and what they do.
#pragma once

#include <string>
#include <vector>

#include "tests/simt/nccl_mesh.h"
#include "tests/simt/region.h"

namespace titanite::simt {

struct NcclOperation {
    enum class Kind { all_gather, reduce_scatter, all_reduce, broadcast, send, receive };
    static constexpr int none = -1;

    Kind kind;
    const void* input;
    void* output;
    int64_t count;         // for all_gather and reduce_scatter, that of one rank
    int type;              // an ncclDataType_t
    int reduction = none;  // an ncclRedOp_t
    int peer = none;       // or the root

    bool is_collective() const { return kind != Kind::send && kind != Kind::receive; }
    Role role() const { return is_collective() ? Role::collective : kind == Kind::send ? Role::send : Role::receive; }
    const char* name() const;

    void check(const Mesh& mesh) const;
};

// What one group holds for one communicator. Its operations run at the same time.
void check_launch(const std::vector<NcclOperation>& operations, const Mesh& mesh);
void run_launch(const std::vector<NcclOperation>& operations, Mesh& mesh);

}  // namespace titanite::simt
