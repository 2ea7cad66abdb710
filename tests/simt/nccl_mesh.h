// The processes behind the stand-in for NCCL, each joined to every other by a socket.
//
// All traffic is a swap: two ranks give each other a message, and neither goes on until it has the other's. So no
// buffer lets a rank run ahead, and a wait that can never end is found and rejected.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace titanite::simt {

// A rank's nth send to a peer meets that peer's nth receive from it, and its nth collective the peer's nth.
enum class Role { collective, send, receive };

// A meeting of two calls, which blocks the hosts, is counted apart from one of two launches on their streams.
enum class Place { host, stream };

struct Swap {
    int peer;
    Role role;
    std::string terms;  // the peer must give the same
    std::string_view given;
    bool optional = false;  // a peer that has gone is no fault
    std::string taken;
};

class Mesh {
public:
    // Blocks until `size` processes have come with this name. It is in no file system, so it leaves nothing behind.
    Mesh(const std::string& name, int rank_in_mesh, int ranks);
    Mesh(const Mesh&) = delete;
    ~Mesh();

    // Makes all the swaps at once.
    void swap(Place place, std::vector<Swap>& swaps);

    // One collective swap with every peer. Returns what each rank gave, this one too.
    std::vector<std::string> gather(Place place, const std::string& terms, const std::vector<std::string_view>& given,
                                    bool optional = false);

    const int rank;
    const int size;

private:
    struct Link;
    class Wait;

    static std::vector<Mesh*>& all();

    int number_;                                // counts this process's meshes, to name them in messages
    std::vector<std::unique_ptr<Link>> links_;  // by peer
};

}  // namespace titanite::simt
