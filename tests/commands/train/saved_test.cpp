// What is saved is what the run reported, and works where it is served.
#include "model/io/rounding.h"
#include "tests/commands/train/small_run.h"

namespace titanite::test {
namespace {

// SmallRun on a copy of its model, in any type.
struct CopiedModel : SmallRun {
    const fs::path model = scratch.copy(kept / "model", "base");
    const fs::path weights = model / "model.safetensors";

    Words train(const std::string& flags) const { return words(flags) + Words{"--model", model}; }
    double loss(const fs::path& folder) const { return loss_of({"--model", folder, "--data", kept / "data.jsonl"}); }
    Words evaluated() const { return {"--eval-data", kept / "data.jsonl", "--eval-every", "1000000"}; }

    void store_as(const std::string& type) const {
        WeightMap all = read_weights(model);
        for (auto& entry : all) entry.second.dtype = type;
        write_weights(weights, all);
    }

    void check_keeps_gain(const fs::path& saved) const {
        const double reported = read_lines(out / "metrics.jsonl").back()["eval_loss"];
        CHECK(std::abs(loss(saved) - reported) <= 0.03 * std::abs(loss(model) - reported));
    }
};

const std::string one_chat =
    R"({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]})";

}  // namespace

TEST_CASE("saved type: what rounding loses is set against what was learned, in each part") {
    const auto is_noticeable = [](const char* type, std::vector<float> first, std::vector<float> trained) {
        RoundingLoss loss;
        loss.add("model.norm.weight", type, first, trained);
        return loss.is_noticeable();
    };
    CHECK(is_noticeable("BF16", {1, 1}, {1.001, 0.999}));
    CHECK_FALSE(is_noticeable("BF16", {1, 1}, {1.1, 0.9}));
    CHECK_FALSE(is_noticeable("BF16", {0.3}, {0.3}));  // a drawn weight that was not trained
    CHECK_FALSE(is_noticeable("F16", {1}, {1.01}));
    CHECK(is_noticeable("F16", {1}, {70000}));

    RoundingLoss parts;
    parts.add("lm_head.weight", "BF16", std::array{1.0F}, std::array{2.0F});
    parts.add("model.norm.weight", "BF16", std::array{1.0F}, std::array{1.001F});
    CHECK(parts.is_noticeable());
}

TEST_CASE_FIXTURE(CopiedModel, "saved type: the input's unless that loses the update, in a run and in export") {
    for (const auto& [input, flags, ranks, expected] : {std::tuple{"BF16", "--lr 1e-5", 1, "F32"},
                                                        {"BF16", "--lr 1e-5 --tp 2", 2, "F32"},
                                                        {"BF16", "--lr 0.01", 2, "BF16"},
                                                        {"F16", "--lr 1e-6", 1, "F32"},
                                                        {"BF16", "--lr 1e-4 --lora-rank 2", 2, "F32"},
                                                        {"BF16", "--lr 0.03 --lora-rank 2", 1, "BF16"}}) {
        INFO(std::string(input), " ", std::string(flags));
        const Scratch exports;
        fs::remove_all(out);
        store_as(input);
        succeed(train(flags + std::string(" --adam-eps 1e-8 --steps 8 --save-every 7")) + evaluated(), ranks);
        CHECK(type_of(out / "model") == expected);
        check_keeps_gain(out / "model");
        succeed({"export", "--checkpoint", out, "--out", exports / "last"});
        CHECK((read_weights(exports / "last") == read_weights(out / "model")));
        succeed({"export", "--checkpoint", checkpoint(7), "--out", exports / "earlier"});
        CHECK(type_of(exports / "earlier") == expected);
    }
}

TEST_CASE_FIXTURE(CopiedModel, "saved type: a named one is obeyed, and without the input to measure from it is fp32") {
    store_as("BF16");
    succeed(train("--lr 1e-5 --steps 3 --save-every 2 --save-dtype bf16"));
    CHECK(type_of(out / "model") == "BF16");
    fs::remove_all(model);
    succeed({"export", "--checkpoint", checkpoint(2), "--out", scratch / "export", "--save-dtype", "auto"});
    CHECK(type_of(scratch / "export") == "F32");
    CHECK(read_file(scratch / "export/config.json").find("bfloat16") == std::string::npos);
}

TEST_CASE_FIXTURE(CopiedModel, "saved model: an input that changes during the run cannot spoil it") {
    store_as("BF16");
    const std::string original = read_file(weights);
    const auto disturbed = [&](const std::string& flags, int ranks, const std::function<void()>& change) {
        fs::remove_all(out);
        LiveRun run(train("--steps 150 " + flags) + evaluated(), ranks);
        await_steps(run, 1);
        kill(run.rank(0), SIGSTOP);
        REQUIRE(steps_done() < 150);
        change();
        kill(run.rank(0), SIGCONT);
        const Outcome outcome = run.finish();
        write_file(weights, original);
        return outcome;
    };
    const auto overwrite = [&] {
        const auto written = fs::last_write_time(weights);
        WeightMap all = read_weights(model);
        for (auto& entry : all) entry.second.values.back() += 1;
        write_weights(weights, all);
        fs::last_write_time(weights, written);
    };
    using Change = std::function<void()>;
    for (const auto& [flags, ranks, change] : {std::tuple<const char*, int, Change>{"--lora-rank 2", 1, overwrite},
                                               {"--freeze embedding --dtype bf16", 2, overwrite},
                                               {"--freeze router", 1, [&] { fs::resize_file(weights, 100); }}}) {
        INFO(std::string(flags));
        const Outcome outcome = disturbed(flags, ranks, change);
        CHECK_MESSAGE(outcome.status == 2, outcome.errors);
        CHECK_FALSE(fs::exists(out / "model"));
        check_mentions(succeed(train("--steps 150 --resume " + std::string(flags)) + evaluated()).errors,
                       {"resuming after step 150"});
        check_keeps_gain(out / "model");
    }
    for (const auto& [flags, change] :
         {std::pair<const char*, Change>{"--lr 1e-6", overwrite}, {"--lora-rank 2", [&] { fs::remove(weights); }}}) {
        INFO(std::string(flags));
        REQUIRE(disturbed(flags, 1, change).status == 0);
        check_keeps_gain(out / "model");
    }
}

TEST_CASE("saved model: nothing that is not finite is saved, as a model or as a checkpoint") {
    const Scratch scratch;
    const fs::path model = scratch.copy(fixture("llama/model"), "base"), out = scratch / "run";
    const auto plant = [&](float value) {  // in the row of a token that no sample has
        WeightMap weights = read_weights(model);
        weights["model.embed_tokens.weight"].values[628 * 64] = value;
        write_weights(model / "model.safetensors", weights);
    };
    const auto check_fails = [&](const std::string& flags, int ranks) {
        fs::remove_all(out);
        const Outcome outcome =
            attempt(Words{"train", "--model", model, "--out", out, "--data", fixture("checkpoint-v1/data.jsonl")} +
                        words_of("--steps 1 --warmup-steps 0 " + flags),
                    ranks);
        CHECK(outcome.status == 1);
        check_mentions(outcome.errors, {"model.embed_tokens.weight is not finite"});
        CHECK_FALSE(fs::exists(out / "model"));
        CHECK(checkpoint_steps(out).empty());
    };
    plant(3e38);
    check_fails("--lr 1 --weight-decay 3 --save-every 1", 2);
    plant(INFINITY);
    check_fails("--lora-rank 2", 1);
    CHECK_FALSE(fs::exists(out));
}

TEST_CASE("serving: the saved model stops at the end of a turn") {
    const Scratch scratch;
    const fs::path model = scratch.copy(fixture("qwen3/model"), "base"), chat = scratch.write("chat.jsonl", one_chat);
    patch_json(model / "config.json", R"({"eos_token_id": 616, "bos_token_id": 616})");
    patch_json(model / "tokenizer_config.json", R"({"eos_token": "<|endoftext|>"})");
    succeed({"train", "--model", model, "--data", chat, "--out", scratch / "a", "--save-every", "1"});
    CHECK(read_json(scratch / "a/model/generation_config.json") ==
          Json::parse(R"({"bos_token_id": 616, "eos_token_id": [616, 618]})"));

    scratch.write("base/generation_config.json", R"({"eos_token_id": [616, 3], "top_k": 20})");
    succeed({"train", "--model", model, "--data", chat, "--out", scratch / "b", "--save-every", "1"});
    succeed({"export", "--checkpoint", scratch / "b", "--out", scratch / "export"});
    const Json generation = read_json(scratch / "export/generation_config.json");
    CHECK(generation["eos_token_id"] == Json{616, 3, 618});
    CHECK(generation["top_k"] == 20);
}

TEST_CASE("serving: --chat-format replaces the template, wherever that is") {
    const Scratch scratch;
    const fs::path model = scratch.copy(fixture("llama/model"), "base"), chat = scratch.write("chat.jsonl", one_chat);
    const auto saved_with = [&](const std::string& format) {
        succeed({"train", "--model", model, "--data", chat, "--out", scratch / format, "--chat-format", format});
        return scratch / format / "model";
    };
    const Json own{{"chat_template",
                    "{{ bos_token }}{% for turn in messages %}<|start_header_id|>{{ turn.role }}<|end_header_id|>\n\n"
                    "{{ turn.content | trim }}<|eot_id|>{% endfor %}"}};
    patch_json(model / "tokenizer_config.json", own.dump());
    scratch.write("base/chat_template.json", own.dump());
    const fs::path saved = saved_with("llama3.1");
    check_mentions(read_file(saved / "chat_template.jinja"), {"<|start_header_id|>", "Today Date: 26 Jul 2024"});
    CHECK_FALSE(read_json(saved / "tokenizer_config.json").contains("chat_template"));
    CHECK_FALSE(fs::exists(saved / "chat_template.json"));
}

TEST_CASE("serving: videos get the same tokens from the saved model, with no flags") {
    const Scratch scratch;
    succeed({"new", "--model", "tiny-vl", "--out", scratch / "preset"});
    const fs::path data = scratch.write(
        "video.jsonl",
        R"({"messages": [{"role": "user", "content": "<video>"}, )"
        R"({"role": "assistant", "content": "b"}], "video": ["six-0.png", "six-1.png", "six-2.png", "six-3.png"]})");
    const Words common{"--data", data, "--media-root", fixture("vl-video/videos")};
    const Words preset =
        Words{"--model", scratch / "preset"} + words_of("--max-pixels 784 --video-markers flat --video-fps 1");
    succeed(Words{"train", "--init", "scratch", "--out", scratch / "run"} + common + preset);
    const Words inspect = Words{"inspect", "--json"} + common;
    CHECK(succeed(inspect + Words{"--model", scratch / "run/model"}).out == succeed(inspect + preset).out);
    CHECK(read_json(scratch / "run/model/video_preprocessor_config.json")["patch_size"] == 7);
    check_mentions(read_file(scratch / "run/model/chat_template.jinja"), {"<|video_pad|>"});
}

TEST_CASE_FIXTURE(CopiedModel, "serving: the saved context holds the longest sample, also after a resume") {
    patch_json(model / "config.json", R"({"text_config": {"max_position_embeddings": 16, "tie_word_embeddings": null},
                                          "tie_word_embeddings": true})");
    patch_json(model / "tokenizer_config.json", R"({"model_max_length": 16})");
    const Words flags = words_of("--no-shuffle --batch-size 1 --init scratch --resume");
    succeed(train("--steps 6") + flags);
    succeed(train("--steps 7") + flags);
    const Json text = read_json(out / "model/config.json")["text_config"];
    CHECK(text["max_position_embeddings"] == 32);  // the sixth sample's
    CHECK(read_json(out / "model/tokenizer_config.json")["model_max_length"] == 32);
    CHECK(text["tie_word_embeddings"] == true);
}

}  // namespace titanite::test
