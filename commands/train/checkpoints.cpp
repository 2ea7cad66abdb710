#include "commands/train/checkpoints.h"

#include "commands/train/stop.h"
#include "core/json.h"
#include "core/log.h"
#include "core/publish.h"

namespace titanite {
namespace {

using namespace std::chrono_literals;

constexpr double usual_interval = 30 * 60;
constexpr size_t unscheduled_kept = 2;

// What a rank tells rank 0 when it is done: its file, its error, or that it had nothing to save.
std::string write_shards(const StateWriter& shards, const fs::path& path, const std::stop_token& stop) {
    if (shards.bytes() == 0) return "{}";
    try {
        fs::create_directories(path.parent_path());
        const FileRecord file = shards.write(path, stop);
        return json_line({{"name", file.name}, {"bytes", file.bytes}, {"crc32", file.crc32}});
    } catch (const std::exception& error) {
        return json_line({{"error", error.what()}});
    }
}

}  // namespace

Checkpoints::Checkpoints(const Options& options, const World& world, const HostShare& host, const RunFolder& folder,
                         State state, const Manifest& run, const ModelFiles& files,
                         const std::optional<Manifest>& resumed)
    : options_(options), world_(world), host_(host), folder_(folder), state_(state), run_(run), files_(files) {
    if (!resumed) return;
    const Stopwatch clock;
    load_shards(state.model, state.optimizer, *resumed);
    state.loader.resume(resumed->step, resumed->data);
    saved_step_ = resumed->step;
    log::note(fmt::format("resuming after step {}, loaded in {:.3f} s", resumed->step, clock.seconds()));
}

// A run that fails must end within seconds, so a save gets only a moment more.
Checkpoints::~Checkpoints() {
    if (saving_.valid()) saving_.wait_for(1s);
    stop_.request_stop();
}

bool Checkpoints::after_step(int64_t step) {
    if (saving_.valid() && saving_.wait_for(0s) == std::future_status::ready) join();
    const Wish wish = agree();
    const bool scheduled = options_.save_every && step % *options_.save_every == 0;
    if (scheduled || wish != Wish::go_on) start(step, scheduled);
    if (wish != Wish::stop) return false;
    save_now(step);
    log::note(fmt::format("stopped after step {}; the same command with --resume goes on from there", step));
    return true;
}

bool Checkpoints::save_now(int64_t step) {
    if (!folder_.is_shared()) return false;
    if (step != saved_step_) start(step, options_.save_every.has_value());
    join();
    world_.barrier();  // or a rank that fails next could end the job before rank 0 has renamed the folder
    return true;
}

void Checkpoints::finish(int64_t step) {
    if (options_.save_every || options_.resume || saved_step_ > 0 || agree() == Wish::stop) save_now(step);
}

// Clocks differ, and a signal may reach one rank before another.
Checkpoints::Wish Checkpoints::agree() const {
    if (!folder_.is_shared()) return Wish::go_on;
    const double interval = options_.save_interval.value_or(usual_interval);
    Wish mine = interval > 0 && since_save_.seconds() >= interval ? Wish::save : Wish::go_on;
    if (stop_was_signalled() || (options_.time_limit && seconds_since_start() >= *options_.time_limit))
        mine = Wish::stop;
    return std::ranges::max(world_.all_gather_values(mine));
}

void Checkpoints::start(int64_t step, bool scheduled) {
    const Stopwatch clock;
    join();
    const fs::path path =
        partial_name(checkpoint_path(options_.out, step)) / fmt::format("rank-{:05}.safetensors", world_.rank());
    auto shards = std::make_unique<StateWriter>(state_.model, state_.optimizer);
    std::string receipt;
    if (shards->bytes() > 0 && snapshot_fits(shards->bytes())) {
        shards->take_snapshot();
    } else {
        receipt = write_shards(*std::exchange(shards, nullptr), path, {});
    }
    Manifest manifest = run_;
    manifest.step = step;
    manifest.data = state_.loader.position();
    saving_ = std::async(std::launch::async, [=, this, shards = std::move(shards)]() mutable {
        if (shards) receipt = write_shards(*std::exchange(shards, nullptr), path, stop_.get_token());
        if (world_.rank() == 0) {
            commit(std::move(manifest), receipt, scheduled);
        } else {
            world_.post(0, World::Topic::shard_written, receipt);
        }
        return clock.seconds();
    });
    saved_step_ = step;
    since_save_ = {};
    stall_seconds_ = clock.seconds();
}

void Checkpoints::join() {
    if (!saving_.valid()) return;
    const OpenCalls::Entry open(world_.open_calls(), {"the saving of a checkpoint"}, [this] {
        const int rank = awaited_rank_;
        return rank == 0 ? std::vector<int>() : std::vector{rank};
    });
    const double seconds = saving_.get();
    log::note(fmt::format("saved {} in {:.3f} s; training waited {:.3f} s",
                          checkpoint_path(options_.out, saved_step_).string(), seconds, stall_seconds_));
}

// Half of what is spare, since the data needs some too, and a later step may need more than any so far.
bool Checkpoints::snapshot_fits(int64_t bytes) const {
    const Device& device = state_.model.device();
    const Arena& arena = device.arena();
    return 2 * bytes <= (device.backend() == Backend::cpu ? arena.capacity() - arena.peak() : host_.memory_bytes);
}

void Checkpoints::commit(Manifest manifest, const std::string& own_receipt, bool scheduled) {
    const fs::path folder = checkpoint_path(options_.out, manifest.step);
    const fs::path partial = partial_name(folder);
    std::vector<Json> receipts{Json::parse(own_receipt)};
    for (awaited_rank_ = 1; awaited_rank_ < world_.size(); awaited_rank_++)
        receipts.push_back(Json::parse(await_receipt(awaited_rank_)));
    awaited_rank_ = 0;
    try {
        for (const Json& receipt : receipts) {
            if (receipt.contains("error")) throw RunError("{}", receipt["error"].get<std::string>());
            if (!receipt.empty()) manifest.shards.push_back({receipt["name"], receipt["bytes"], receipt["crc32"]});
        }
        for (const FileRecord& shard : manifest.shards) {
            if (!fs::exists(partial / shard.name))
                throw RunError("rank 0 cannot see {}", (partial / shard.name).string());
        }
        fs::create_directories(partial);
        write_model_files(state_.model.spec(), files_, partial);
        for (const auto& file : read_model_files(partial))
            manifest.model_files.push_back(FileRecord::of(partial, file.first));
        manifest.write(partial);
        if (const fs::path metrics = fs::path(options_.out) / metrics_file; fs::exists(metrics))
            sync_path(metrics);  // a resume will not write these steps' lines again
        sync_path(options_.out);
        publish(folder);
    } catch (const std::exception& error) {
        std::error_code ignored;
        fs::remove_all(partial, ignored);
        throw RunError("cannot save the checkpoint of step {}: {}", manifest.step, error.what());
    }
    delete_old(manifest.step, scheduled);
}

std::string Checkpoints::await_receipt(int rank) const {
    while (!stop_.stop_requested()) {
        if (auto note = world_.collect(World::Topic::shard_written, rank)) return std::move(note->text);
        std::this_thread::sleep_for(2ms);
    }
    throw RunError("the run ended before rank {} had saved", rank);
}

// Without --keep, only those go that nobody asked for by their step, and only if this process saved them.
void Checkpoints::delete_old(int64_t step, bool scheduled) {
    if (options_.keep) {
        const std::vector<int64_t> steps = checkpoint_steps(options_.out);
        for (size_t i = *options_.keep; i < steps.size(); i++) remove_whole(checkpoint_path(options_.out, steps[i]));
    } else if (!scheduled) {
        for (unscheduled_.push_back(step); unscheduled_.size() > unscheduled_kept; unscheduled_.pop_front()) {
            const fs::path old = checkpoint_path(options_.out, unscheduled_.front());
            if (fs::exists(old)) remove_whole(old);
        }
    }
}

}  // namespace titanite
