// Parses the turns that turns.py prints with stock llama.cpp's parser, as llama-server would parse a whole reply.
// Reads them from standard input, and prints a list with each turn's message, or null where the parser fails.

#include <fstream>
#include <iostream>
#include <sstream>

#include <nlohmann/json.hpp>

#include "chat.h"
#include "json.h"

using json = nlohmann::ordered_json;

static common_chat_msg parse(const json & turn) {
    std::stringstream source;
    source << std::ifstream(turn["path"].get<std::string>()).rdbuf();
    auto templates = common_chat_templates_init(nullptr, source.str(), "<s>", "</s>");

    common_chat_templates_inputs inputs;
    inputs.messages = common_chat_msgs_parse_oaicompat(common_json::parse(json::array({turn["question"]}).dump()));
    inputs.tools = common_chat_tools_parse_oaicompat(common_json::parse(turn["tools"].dump()));
    inputs.parallel_tool_calls = true;
    inputs.reasoning_format = COMMON_REASONING_FORMAT_DEEPSEEK;
    for (const auto & [name, value] : turn["variables"].items()) {
        inputs.chat_template_kwargs[name] = value.dump();
    }

    common_chat_params chat = common_chat_templates_apply(templates.get(), inputs);
    common_chat_parser_params parser(chat);
    parser.parser = chat.parser;
    return common_chat_parse(common_chat_input(turn["reply"].get<std::string>()), false, parser);
}

int main() {
    json messages = json::array();
    for (const auto & turn : json::parse(std::cin)) {
        try {
            messages.push_back(json::parse(parse(turn).to_json_oaicompat().dump()));
        } catch (const std::exception &) {
            messages.push_back(nullptr);
        }
    }
    std::cout << messages;
}
