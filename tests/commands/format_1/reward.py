def vowels(responses):
    return [sum(map(text.count, "aeiou")) + len(text) for text in responses]
