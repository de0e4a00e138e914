"""Made-up, model-labelled answers: for each question with its references, right ones and wrong ones."""

CASES = [
    (
        "does he sweep ?",
        ["no he never sweeps he just carries it", "he does not sweep .", "no , he only holds the broom"],
        ["no", "No.", "Nope", "No, he doesn't.", "He never sweeps.", "No, the man only carries the broom around."],
        ["yes", "Yes, he does.", "He sweeps the floor.", "yes or no", "Yes. No.", "", "does he sweep ?"],
    ),
    (
        "Is the door open?",
        ["The door is wide open."],
        ["Yes", "It is open."],
        ["No", "The door is not open.", "The door is closed.", "It is open or closed."],
    ),
    (
        "Is the dog barking?",
        ["Yes"],
        ["yes", "Yes, it is barking loudly at the door.", "The dog is barking loudly."],
        ["no", "The dog is not barking.", "I cannot tell."],
    ),
    (
        "what colour is her shirt ?",
        ["her shirt is red .", "she wears a red shirt", "it is red"],
        [
            *(
                "red",
                "It's a red one.",
                "The woman in the video is wearing a red shirt while she stands in the kitchen.",
            ),
            "Looking at the frames, the woman has on a red shirt. She is standing by a table, and seems relaxed.",
        ],
        [
            *(
                "blue",
                "her shirt is blue .",
                "Her shirt is not red.",
                "yes",
                "red or blue",
                "It is red. It is blue. It is green.",
            ),
            *("Her shirt is red, blue, green, yellow, black or white.", "red, blue, green, yellow, black, white"),
            *("red blue green yellow black white", "Her shirt is red and blue and green and yellow."),
            "The woman in the video is wearing a green shirt while she stands in the kitchen.",
        ],
    ),
    (
        "how many people are there ?",
        ["there are two people in the video", "two people", "i see a man and a woman"],
        ["two", "2", "There are 2 people.", "I can see two people in the clip, who are both sitting on a sofa."],
        [
            "three",
            "there are three people in the video",
            "there is only one person in the video",
            "one, two, three or four",
        ],
    ),
    (
        "What does he do after he grabs the cup?",
        ["He drinks out of it."],
        ["He takes a drink from the cup.", "After grabbing the cup, the man lifts it to his mouth and drinks from it."],
        [
            *("He puts it on the floor.", "He does not drink out of it.", "I don't know."),
            "He drinks from it, washes it, throws it, drops it or puts it away.",
        ],
    ),
    (
        "How old is the boy?",
        ["He is 12 years old."],
        ["twelve", "About 12."],
        ["He is 30 years old."],
    ),
    ("How many people are there?", ["Just one man."], ["1", "There is one person."], ["2", "There are two men."]),
    ("How old is he?", ["He is about twenty five."], ["25"], ["60"]),
    ("What is he holding?", ["He is holding a cup."], ["a cup"], ["He is holding something.", "a broom"]),
    ("Is he sitting or standing?", ["He is sitting."], ["sitting"], ["yes", "standing"]),
    (
        "What color is his shirt?",
        ["His shirt is red."],
        [
            "Based on the frames provided, the man standing near the window appears to be wearing a red shirt, "
            "although the lighting is dim."
        ],
        [
            "His shirt.",
            "Based on the frames provided, the man standing near the window appears to be wearing a blue shirt, "
            "although the lighting is dim.",
        ],
    ),
    (
        "Is he wearing a hat?",
        ["Yes, he is wearing a hat."],
        [
            "Yes. Looking at the video carefully, the man who walks into the kitchen can be seen to have a dark hat "
            "on his head for the whole clip."
        ],
        ["No. Looking at the video carefully, the man who walks into the kitchen has nothing on his head."],
    ),
    (
        "what can you hear ?",
        ["i hear a dog barking ."],
        ["a dog", "I can't be sure, but it sounds like a dog."],
        ["it can be heard", "i hear a sound", "i hear an animal", "i hear rain .", "Sorry, I am unable to tell."],
    ),
    (
        "does she sit down ?",
        ["no , she stands the whole time"],
        ["no , she never sits down", "i don 't think so"],
        ["i do not know if she sits down", "she may or may not sit down", "maybe", "there is a chair"],
    ),
    (
        "what is he eating ?",
        ["i can 't tell what it is"],
        ["It is not clear what he is eating.", "no idea"],
        ["he is eating pizza"],
    ),
    (
        "what does he do ?",
        ["he takes off his shoes , then lies on the sofa"],
        ["He lies on the couch after taking off his shoes.", "First he removes his shoes, and then he lies down."],
        ["After lying on the couch he takes off his shoes.", "he does something on the sofa"],
    ),
    ("when does she smile ?", ["after she reads the letter"], ["she reads it , then smiles"], ["before she reads it"]),
    (
        "Which way does it move?",
        ["It moves up."],
        ["up", "It moves upwards.", "It is moving up."],
        ["It moves.", "It moves right.", "It moves down.", "It moves in a circular motion."],
    ),
    ("Where does he go?", ["He goes out."], ["out", "He walks out."], ["He goes.", "He goes in."]),
]
