// One rank's share of `generate --data`: it keeps a batch of questions under way, and hands back the answers.
#pragma once

#include <deque>

#include "commands/flags/settings.h"
#include "data/chat/question.h"
#include "data/dataset.h"
#include "model/generator.h"

namespace titanite {

// --max-tokens limits the prompt and the answer together, as it does a training sample.
int64_t answer_limit(const GenerateSettings& settings, int64_t max_tokens, const Sample& prompt);

// The records of a data set, as the flags say to ask them. Threads can share one.
struct Questions {
    Question at(int64_t index) const;

    const Dataset& dataset;
    const Encoder& encoder;
    const GenerateSettings& settings;
};

struct Answer {
    int64_t index = 0;  // in the data set
    std::string text;
    std::optional<std::string> reference;
    int64_t tokens = 0;
    bool is_cut = false;
};

class Answerer {
public:
    struct Task {
        int64_t index;
        SampleShape prompt;
        int64_t limit;
    };

    Answerer(Model& model, const Questions& questions, std::deque<Task> tasks, uint64_t seed)
        : model_(model), questions_(questions), tasks_(std::move(tasks)), seed_(seed) {}

    bool is_done() const { return tasks_.empty() && open_.empty(); }

    // One pass of the model. Returns the answers that it completes.
    std::vector<Answer> advance();

private:
    void start_group();
    void fill_slots();

    Model& model_;
    const Questions& questions_;
    std::deque<Task> tasks_;  // not yet started
    uint64_t seed_;
    std::optional<Generator> generator_;
    int64_t left_in_group_ = 0;
    MemoryLimit pass_limit_;  // on the prompts that start together
    std::map<int64_t, Answer> open_;
};

}  // namespace titanite
