#include "tests/simt/nccl_mesh.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <deque>
#include <set>
#include <utility>

#include "tests/simt/simt.h"

namespace titanite::simt {
namespace {

// Messages keep their order within a channel. There is one for each place and role, and one for probes.
constexpr int probe_channel = 6;
constexpr int channel_count = 7;

int channel_of(Place place, Role role) { return 3 * static_cast<int>(place) + static_cast<int>(role); }

Role counterpart(Role role) { return role == Role::send ? Role::receive : role == Role::receive ? Role::send : role; }

struct Message {
    std::string text;
    std::string data;
};

struct Frame {
    uint64_t channel;
    uint64_t text_bytes;
    uint64_t data_bytes;
};

template <class T>
std::string_view bytes_of(const T& value) {
    return {reinterpret_cast<const char*>(&value), sizeof(T)};
}

template <class T>
T read_as(const char* bytes) {
    T value;
    std::memcpy(&value, bytes, sizeof(T));
    return value;
}

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

// For a peer that is stuck outside NCCL, which cannot be told from a slow one.
void check_deadline(double start, const std::string& waiting) {
    static const char* const chosen = std::getenv("TITANITE_SIMT_TIMEOUT");
    const double seconds = chosen != nullptr ? std::strtod(chosen, nullptr) : 600;
    require(now() - start < seconds, "NCCL: no answer in {} s (TITANITE_SIMT_TIMEOUT): {}", seconds, waiting);
}

// --- Sockets

void check_system(bool succeeded, const char* call) {
    if (!succeeded) reject(fmt::format("NCCL: {} failed in the stand-in: {}", call, std::strerror(errno)));
}

int make_socket() {
    const int descriptor = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    check_system(descriptor >= 0, "socket");
    return descriptor;
}

// `call` is bind or connect. A path that starts with a zero byte is in Linux's abstract namespace.
bool attach(decltype(&connect) call, int descriptor, const std::string& name, int rank) {
    const std::string path = fmt::format("{}/{}", name, rank);
    sockaddr_un address{.sun_family = AF_UNIX};
    const size_t length = path.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
    return call(descriptor, reinterpret_cast<sockaddr*>(&address), offsetof(sockaddr_un, sun_path) + 1 + length) == 0;
}

}  // namespace

struct Mesh::Link {
    explicit Link(int connected) : descriptor(connected) {}
    Link(const Link&) = delete;
    ~Link() { close(descriptor); }

    void post(int channel, std::string_view text, std::string_view data) {
        const Frame frame{static_cast<uint64_t>(channel), text.size(), data.size()};
        outgoing.append(bytes_of(frame)).append(text).append(data);
        posted[channel]++;
    }

    bool has_more_to_write() const { return !gone && !outgoing.empty(); }

    // Neither of these blocks.
    void write_some() {
        while (has_more_to_write()) {
            const ssize_t bytes =
                send(descriptor, outgoing.data() + written, outgoing.size() - written, MSG_DONTWAIT | MSG_NOSIGNAL);
            if (bytes <= 0) return;  // if the peer has gone, reading shows it
            written += bytes;
            if (written == outgoing.size()) outgoing.resize(written = 0);
        }
    }

    void read_some() {
        static std::array<char, 1 << 16> buffer;
        while (!gone) {
            const ssize_t bytes = recv(descriptor, buffer.data(), buffer.size(), MSG_DONTWAIT);
            if (bytes < 0 && (errno == EAGAIN || errno == EINTR)) break;
            gone = bytes <= 0;
            if (!gone) incoming.append(buffer.data(), bytes);
        }
        while (incoming.size() >= sizeof(Frame)) {
            const auto frame = read_as<Frame>(incoming.data());
            const size_t data_start = sizeof(Frame) + frame.text_bytes;
            if (incoming.size() < data_start + frame.data_bytes) break;
            inbox[frame.channel].push_back(
                {incoming.substr(sizeof(Frame), frame.text_bytes), incoming.substr(data_start, frame.data_bytes)});
            incoming.erase(0, data_start + frame.data_bytes);
        }
    }

    int descriptor;
    bool gone = false;
    std::string incoming;
    std::string outgoing;
    size_t written = 0;  // of outgoing
    std::array<int64_t, channel_count> posted{};
    std::array<int64_t, channel_count> expected{};
    std::array<std::deque<Message>, channel_count> inbox;
};

// One blocked call of swap(). It looks for deadlocks as Chandy, Misra and Haas do: it sends a probe to each rank that
// it waits for, which passes it on if it is blocked too. A probe that comes home has gone round a cycle of waits.
class Mesh::Wait {
public:
    Wait(Mesh& mesh, Place place, std::vector<Swap>& swaps) : mesh_(mesh), place_(place) {
        for (Swap& swap : swaps) {
            Link& link = *mesh.links_[swap.peer];
            link.post(channel_of(place, swap.role), swap.terms, swap.given);
            const int channel = channel_of(place, counterpart(swap.role));
            debts_.push_back({&swap, &link, channel, ++link.expected[channel]});
        }
    }

    void finish() {
        const double start = now();
        double next_probe = start + 0.05;
        collect();
        while (!debts_.empty() || is_writing()) {
            move_bytes();
            collect();
            if (debts_.empty()) continue;
            answer_probes();
            if (now() < next_probe) continue;
            check_deadline(start, describe(debts_.front()));
            forward({.origin = getpid(), .round = ++rounds}, "");
            next_probe = now() + std::min(now() - start, 1.0);
        }
    }

private:
    // A message that a peer still owes: its `number`th on that channel.
    struct Debt {
        Swap* swap;
        Link* link;
        int channel;
        int64_t number;
    };

    struct Probe {
        int64_t origin;
        int64_t round;
        int64_t channel;  // with `number`, the debt that it follows
        int64_t number;
    };

    std::string describe(const Debt& debt) const {
        constexpr std::array<const char*, 3> roles = {"", "ncclSend of ", "ncclRecv of "};
        return fmt::format("rank {} of communicator {} waits on its {} for rank {} in {}{}", mesh_.rank, mesh_.number_,
                           place_ == Place::host ? "host" : "stream", debt.swap->peer,
                           roles[static_cast<int>(debt.swap->role)], debt.swap->terms);
    }

    bool is_writing() const {
        return std::any_of(mesh_.links_.begin(), mesh_.links_.end(),
                           [](const auto& link) { return link && link->has_more_to_write(); });
    }

    // Those of every mesh, since a cycle can pass through several.
    static std::vector<Link*> open_links() {
        std::vector<Link*> links;
        for (const Mesh* mesh : all()) {
            for (const auto& link : mesh->links_)
                if (link && !link->gone) links.push_back(link.get());
        }
        return links;
    }

    static void move_bytes() {
        const std::vector<Link*> links = open_links();
        std::vector<pollfd> watched;
        watched.reserve(links.size());
        for (const Link* link : links)
            watched.push_back(
                {link->descriptor, static_cast<short>(POLLIN | (link->has_more_to_write() ? POLLOUT : 0))});
        poll(watched.data(), watched.size(), 50);
        for (size_t index = 0; index < links.size(); index++) {
            if (watched[index].revents == 0) continue;
            links[index]->write_some();
            links[index]->read_some();
        }
    }

    void collect() {
        std::vector<Debt> left;
        for (const Debt& debt : debts_) {
            std::deque<Message>& inbox = debt.link->inbox[debt.channel];
            if (!inbox.empty()) {
                require(inbox.front().text == debt.swap->terms, "NCCL: the ranks disagree: {}, but it came with {}",
                        describe(debt), inbox.front().text);
                debt.swap->taken = std::move(inbox.front().data);
                inbox.pop_front();
            } else if (!debt.link->gone) {
                left.push_back(debt);
            } else {
                require(debt.swap->optional, "NCCL: {}, but it has ended or closed the communicator", describe(debt));
            }
        }
        debts_ = std::move(left);
    }

    void forward(Probe probe, const std::string& path) {
        for (const Debt& debt : debts_) {
            probe.channel = debt.channel;
            probe.number = debt.number;
            debt.link->post(probe_channel, path + "\n  " + describe(debt), bytes_of(probe));
        }
    }

    void answer_probes() {
        for (Link* link : open_links()) {
            for (const Message& message : std::exchange(link->inbox[probe_channel], {})) {
                const auto probe = read_as<Probe>(message.data.data());
                if (link->posted[probe.channel] >= probe.number) continue;  // that debt has been paid since
                if (probe.origin == getpid()) {
                    require(probe.round <= earlier_rounds_, "NCCL: deadlock:{}", message.text);
                } else if (seen_.emplace(probe.origin, probe.round).second) {
                    forward(probe, message.text);
                }
            }
        }
    }

    static inline int64_t rounds = 0;

    Mesh& mesh_;
    Place place_;
    std::vector<Debt> debts_;
    int64_t earlier_rounds_ = rounds;  // their probes tell of waits that are over
    std::set<std::pair<int64_t, int64_t>> seen_;
};

std::vector<Mesh*>& Mesh::all() {
    static auto& meshes = *new std::vector<Mesh*>;  // outlives the static objects that hold a communicator
    return meshes;
}

// Each rank calls those below it, and is called by those above.
Mesh::Mesh(const std::string& name, int rank_in_mesh, int ranks) : rank(rank_in_mesh), size(ranks), links_(ranks) {
    static int count = 0;
    number_ = ++count;
    const double start = now();
    const std::string waiting = fmt::format("rank {} of {} waits for the others to join a communicator", rank, size);
    using Greeting = std::array<int, 2>;  // rank and size

    const int listener = make_socket();
    require(attach(bind, listener, name, rank), "NCCL: two processes join a communicator as rank {}", rank);
    check_system(listen(listener, size) == 0, "listen");
    for (int peer = 0; peer < rank; peer++) {
        links_[peer] = std::make_unique<Link>(make_socket());
        for (; !attach(connect, links_[peer]->descriptor, name, peer); usleep(2000)) check_deadline(start, waiting);
        const Greeting mine{rank, size};
        check_system(send(links_[peer]->descriptor, &mine, sizeof(mine), MSG_NOSIGNAL) == sizeof(mine), "send");
    }
    for (int callers = rank + 1; callers < size; callers++) {
        for (pollfd watched{listener, POLLIN}; poll(&watched, 1, 50) <= 0;) check_deadline(start, waiting);
        auto link = std::make_unique<Link>(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
        Greeting theirs{};
        check_system(recv(link->descriptor, &theirs, sizeof(theirs), MSG_WAITALL) == sizeof(theirs), "accept");
        const auto [peer, their_size] = theirs;
        require(their_size == size, "NCCL: the ranks disagree on a communicator's size: {} and {}", size, their_size);
        require(!links_[peer], "NCCL: two processes join a communicator as rank {}", peer);
        links_[peer] = std::move(link);
    }
    close(listener);
    all().push_back(this);
}

Mesh::~Mesh() { std::erase(all(), this); }

void Mesh::swap(Place place, std::vector<Swap>& swaps) { Wait(*this, place, swaps).finish(); }

std::vector<std::string> Mesh::gather(Place place, const std::string& terms, const std::vector<std::string_view>& given,
                                      bool optional) {
    std::vector<Swap> swaps;
    for (int peer = 0; peer < size; peer++)
        if (peer != rank) swaps.push_back({peer, Role::collective, terms, given[peer], optional});
    swap(place, swaps);
    std::vector<std::string> taken(size);
    taken[rank] = given[rank];
    for (Swap& done : swaps) taken[done.peer] = std::move(done.taken);
    return taken;
}

}  // namespace titanite::simt
