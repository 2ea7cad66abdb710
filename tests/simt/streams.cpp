// Streams and events.
//
// Nothing runs until the host waits for it, and then only what it needs, the streams taking turns at random. So work
// that a program has forgotten to wait for has most likely not run.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <thread>
#include <utility>

#include "tests/simt/runtime.h"

namespace titanite::simt {
namespace {

using Clock = std::chrono::steady_clock;

// The first `steps` steps of a stream.
struct Mark {
    CUstream_st* stream = nullptr;
    int64_t steps = 0;
};

struct Step {
    std::function<void()> work;
    Mark after;  // on another stream
    bool is_chained = false;
};

}  // namespace
}  // namespace titanite::simt

struct CUstream_st {
    int number;
    int device;
    bool destroyed = false;
    int64_t run = 0;   // steps that have run
    int64_t seen = 0;  // those of them that the host has waited for, which are forgotten
    std::deque<titanite::simt::Step> unseen;
    int polls = 0;
    std::string last_work;

    titanite::simt::Step& step(int64_t index) { return unseen[index - seen]; }
    titanite::simt::Mark end() { return {this, seen + static_cast<int64_t>(unseen.size())}; }
};

struct CUevent_st {
    bool timed;
    bool destroyed = false;
    titanite::simt::Mark mark;
    std::string after;  // the work that it was recorded after
    std::shared_ptr<titanite::simt::Clock::time_point> time;
};

namespace titanite::simt {
namespace {

struct ChainEnd {
    Mark mark;
    std::string name;
};

// Handles are never freed, so that the use of a destroyed one can be told.
struct State {
    std::deque<CUstream_st> streams;
    std::deque<CUevent_st> events;
    std::map<const void*, ChainEnd> chains;
    Dice dice{"streams"};
    bool working = false;
    int64_t calls = 0;                    // other than polls
    std::atomic<std::thread::id> issuer;  // who enqueued last
};

State& state() {
    static State& all = *new State;
    return all;
}

CUstream_st& checked(cudaStream_t stream, std::string_view call) {
    const bool is_default = stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread;  // NOLINT
    require(!is_default, "{} is on the legacy stream 0 or another default stream, for which no other waits", call);
    require(!stream->destroyed, "{} is on a destroyed stream", call);
    state().calls++;
    return *stream;
}

CUevent_st& checked(cudaEvent_t event, std::string_view call) {
    require(event != nullptr && !event->destroyed, "{} is given a null or destroyed event", call);
    return *event;
}

Mark mark_of(cudaEvent_t event, std::string_view call) {
    require(checked(event, call).mark.stream != nullptr, "{}: the event was never recorded, so this waits for nothing",
            call);
    return event->mark;
}

bool has_run(const Mark& mark) { return mark.stream == nullptr || mark.stream->run >= mark.steps; }

// The goals and all that they wait for, as one mark for each stream.
std::vector<Mark> needs_of(std::vector<Mark> goals) {
    std::map<int, Mark> needed;
    while (!goals.empty()) {
        const Mark goal = goals.back();
        goals.pop_back();
        if (goal.stream == nullptr) continue;
        Mark& mark = needed.try_emplace(goal.stream->number, Mark{goal.stream, goal.stream->seen}).first->second;
        for (; mark.steps < goal.steps; mark.steps++) goals.push_back(goal.stream->step(mark.steps).after);
    }
    for (const auto& entry : needed) goals.push_back(entry.second);
    return goals;
}

bool has_plain_work(const Mark& mark) {
    if (has_run(mark)) return false;
    const Step& next = mark.stream->step(mark.stream->run);
    return !next.is_chained && has_run(next.after);
}

// A stream that gets the turn keeps it for as long as it can, which takes it as far ahead of the others as it may go.
// But with an odd seed a collective runs only when nothing else can, so that the wait for one does not also stand for
// the next.
void run(const std::vector<Mark>& marks) {
    require(!state().working, "a stream's work calls the runtime");
    if (std::all_of(marks.begin(), marks.end(), has_run)) return;
    state().working = true;
    open_device_memory();
    while (!std::all_of(marks.begin(), marks.end(), has_run)) {
        const Mark& mark = marks[state().dice.below(std::ssize(marks))];
        for (CUstream_st& stream = *mark.stream; !has_run(mark) && has_run(stream.step(stream.run).after);) {
            if (settings().seed % 2 == 1 && stream.step(stream.run).is_chained &&
                std::ranges::any_of(marks, has_plain_work))
                break;
            if (const auto work = std::exchange(stream.step(stream.run).work, nullptr)) work();
            stream.run++;
        }
    }
    close_device_memory();
    state().working = false;
}

// Asking after work that the host has already seen end is no wait, and is not logged.
cudaError_t wait_for(std::string_view call, std::vector<Mark> goals) {
    const std::vector<Mark> marks = needs_of(std::move(goals));
    if (std::any_of(marks.begin(), marks.end(), [](const Mark& mark) { return mark.stream->seen < mark.steps; }))
        log_call("wait", call);
    run(marks);
    for (const Mark& mark : marks) {
        for (; mark.stream->seen < mark.steps; mark.stream->seen++) mark.stream->unseen.pop_front();
    }
    state().calls++;
    return cudaSuccess;
}

// The first answers are no, so that a program that asks once does not get its work run early.
// A watchdog's thread only looks: it must not be the one to get stuck in a collective.
cudaError_t poll(const std::function<Mark()>& find_mark) {
    const bool issues = state().issuer.load() == std::this_thread::get_id();
    const Lock lock = issues ? Lock(runtime_mutex()) : Lock(runtime_mutex(), std::try_to_lock);
    if (!lock) return cudaErrorNotReady;
    const int64_t calls = state().calls;
    const Mark mark = find_mark();
    const bool done = has_run(mark) || (issues && ++mark.stream->polls % 3 == 0);
    if (done) wait_for("polling", {mark});
    state().calls = calls;
    return done ? cudaSuccess : cudaErrorNotReady;
}

void add(CUstream_st& stream, Step step) {
    stream.unseen.push_back(std::move(step));
    if (settings().eager) run({stream.end()});
}

// A GPU does not need its host in order to go on. Were it so here, a rank that waits in MPI would hold up for ever one
// that needs its part in a collective. So when the host has been away for a while, this thread runs the chains.
void run_chains_while_host_is_away() {
    for (int64_t calls = -1;; std::this_thread::sleep_for(std::chrono::milliseconds(500))) {
        const Lock lock(runtime_mutex());
        if (std::exchange(calls, state().calls) != state().calls) continue;
        std::vector<Mark> ends;
        for (const auto& chain : state().chains) ends.push_back(chain.second.mark);
        run(needs_of(ends));
    }
}

bool is_broken(const std::string& name) {
    return !settings().broken.empty() && name.find(settings().broken) != std::string::npos;
}

void enqueue_after(const Mark& after, cudaStream_t stream, const std::string& name, std::function<void()> work) {
    state().issuer = std::this_thread::get_id();
    add(checked(stream, name), {is_broken(name) ? nullptr : std::move(work), after, after.stream != nullptr});
    stream->last_work = name;
    log_call(fmt::format("stream {}", stream->number), name);
}

}  // namespace

std::recursive_mutex& runtime_mutex() {
    static std::recursive_mutex mutex;
    return mutex;
}

void enqueue(cudaStream_t stream, std::string name, std::function<void()> work) {  // NOLINT(*-value-param)
    const Lock lock(runtime_mutex());
    enqueue_after({}, stream, name, std::move(work));
}

void enqueue_in_chain(const void* chain, cudaStream_t stream, std::string name, std::function<void()> work) {
    const Lock lock(runtime_mutex());
    if (state().chains.empty() && !settings().eager) std::thread(run_chains_while_host_is_away).detach();
    ChainEnd& end = state().chains[chain];
    enqueue_after(end.mark, stream, name, std::move(work));
    end = {stream->end(), std::move(name)};
}

void require_no_pending_chain(const std::string& call) {
    const Lock lock(runtime_mutex());
    for (const auto& chain : state().chains) {
        const ChainEnd& end = chain.second;
        require(end.mark.stream->seen >= end.mark.steps,
                "{} is a hidden synchronisation, and can deadlock with the {} that is still pending", call, end.name);
    }
}

int device_of(cudaStream_t stream, std::string_view call) { return checked(stream, call).device; }

void finish_all_streams() {
    std::vector<Mark> ends;
    for (CUstream_st& stream : state().streams) {
        if (!stream.unseen.empty()) ends.push_back(stream.end());
    }
    wait_for("all streams", ends);
}

}  // namespace titanite::simt

using namespace titanite::simt;

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
    *lowest = 0;
    *highest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
    const Lock lock(runtime_mutex());
    require(flags == cudaStreamNonBlocking, "a blocking stream waits for the legacy one. Use cudaStreamNonBlocking");
    log_call("allocate", "cudaStreamCreate");
    auto& streams = state().streams;
    *stream = &streams.emplace_back(CUstream_st{static_cast<int>(streams.size()), current_device()});
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
    return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, cudaStreamDefault); }

// A destroyed stream still finishes its work.
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    const Lock lock(runtime_mutex());
    wait_for("cudaStreamDestroy", {checked(stream, "cudaStreamDestroy").end()});
    stream->destroyed = true;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    const Lock lock(runtime_mutex());
    return wait_for("cudaStreamSynchronize", {checked(stream, "cudaStreamSynchronize").end()});
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return poll([&] { return checked(stream, "cudaStreamQuery").end(); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
    const Lock lock(runtime_mutex());
    const Mark mark = mark_of(event, "cudaStreamWaitEvent");
    if (settings().broken == "wait for " + event->after) return cudaSuccess;
    if (settings().broken ==
        fmt::format("wait of stream {} for {}", checked(stream, "a wait").number, mark.stream->number))
        return cudaSuccess;
    add(checked(stream, "cudaStreamWaitEvent"), {nullptr, mark});
    log_call(fmt::format("stream {}", stream->number), "cudaStreamWaitEvent");
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    const Lock lock(runtime_mutex());
    finish_all_streams();
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
    const Lock lock(runtime_mutex());
    log_call("allocate", "cudaEventCreate");
    *event = &state().events.emplace_back(CUevent_st{(flags & cudaEventDisableTiming) == 0});
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    const Lock lock(runtime_mutex());
    checked(event, "cudaEventDestroy") = {.destroyed = true};
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    const Lock lock(runtime_mutex());
    if (checked(event, "cudaEventRecord").timed) {
        event->time = std::make_shared<Clock::time_point>();
        enqueue(stream, "cudaEventRecord", [time = event->time] { *time = Clock::now(); });
    }
    event->mark = checked(stream, "cudaEventRecord").end();
    event->after = stream->last_work;
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    const Lock lock(runtime_mutex());
    return wait_for("cudaEventSynchronize", {mark_of(event, "cudaEventSynchronize")});
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    return poll([&] { return mark_of(event, "cudaEventQuery"); });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
    const Lock lock(runtime_mutex());
    for (cudaEvent_t event : {start, end}) {
        const Mark mark = mark_of(event, "cudaEventElapsedTime");
        require(event->timed, "cudaEventElapsedTime: an event was made with cudaEventDisableTiming");
        if (mark.stream->seen < mark.steps) return cudaErrorNotReady;
    }
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
    return cudaSuccess;
}
