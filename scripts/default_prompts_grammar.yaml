# Model-written templates for scripts/default_prompts.py. `<symbol>` stands for one of that symbol's choices.
# A symbol is a list, or one text with `|` between its choices. `<symbol:2>` repeats the choice made for `<symbol:2>`
# earlier in the same prompt, and `<3-9>` is a number in that range.

question:
  - <writing><wish>
  - <writing><wish>
  - <writing><wish>
  - <roleplay>
  - <roleplay>
  - <science_question><explain_wish>
  - <science_question><explain_wish>
  - <society_question><explain_wish>
  - <society_question><explain_wish>
  - <advice>
  - <reasoning>
  - <reasoning>
  - <mathematics>
  - <mathematics>
  - <extraction>
  - <extraction>
  - <coding>
  - <coding>

writing:
  - <write> <tone> <form> about <subject>.
  - <write> <tone> <form> about <subject>, for <audience>.
  - <write> <tone> <form> on <society>, covering <angle> and <angle>.
  - <write> <tone> <form> about <activity> in <place>, with attention to <detail> and <detail>.
  - <write> <tone> <message> to <recipient>, <purpose>.
  - I have to send <tone> <message> to <recipient>, <purpose>. Could you draft it for me?
  - <write> <tone> <fiction> about <character> who <predicament>.
  - <write> <tone> <fiction> set in <setting>, in which <character> <predicament>.
  - 'Continue this story: "<name> had been in <setting> for <2-9> days when <character> came asking about <object>."'
  - Describe <setting> as <character> would see it, dwelling on <detail>, <detail> and <detail>.
  - Describe <character> who <predicament>. Give them a name, a past and a habit.
  - Give me <count> ideas for <form_plural> about <subject>.
  - Plan the sections of <tone> <form> about <subject>. What should each one say?
  - <write> <tone> advertisement for <product>, aimed at <audience>.
  - "<edit>\n\n<sentence> <sentence> <sentence>"
  - "<edit>\n\"<review>\""
write: Write|Write|Write|Compose|Draft|Create|Please write|Craft|Could you write|Help me write|Put together|I need you to write
tone: >-
  a short|a friendly|a formal|a persuasive|an engaging|a vivid|a humorous|a thoughtful|a concise|a detailed|a warm|
  an informative|a dramatic|a professional|an inspiring|a gentle|a lively|an original|a polite|a clear|a moving
form: >-
  article|essay|blog post|speech|newsletter item|report|opinion piece|introduction|guide|summary|review|paragraph|
  podcast script|lesson|brochure|press release|poem|presentation|proposal|diary entry|radio segment|editorial
form_plural: articles|talks|posters|workshops|videos|school projects|titles of a book|short stories|exhibitions
fiction: story|short story|scene|monologue|fable|poem|opening chapter|dialogue|legend|ballad|bedtime story|screenplay scene
message: email|email|letter|message|note|memo|reply
recipient: >-
  my landlord|a new customer|my team|a former teacher|the city council|a supplier|my neighbor|a hiring manager|
  the parents of my students|a conference organizer|my bank|a journalist|our volunteers|an old classmate|my doctor
purpose: >-
  asking to move a deadline by <2-9> days|thanking them for their help with <project>|apologizing for a delay in <project>|
  proposing that we work together on <project>|declining an invitation without giving offense|asking for a refund for <product>|
  announcing the end of <project>|inviting them to a talk on <subject>|explaining why <project> costs more than planned|
  applying for work as <profession>|reminding them of an unpaid invoice|asking for advice about <activity>
project: >-
  the new website|the spring fundraiser|the office move|our customer survey|the roof repair|the product launch|
  the annual audit|the community garden|the training program|the data migration|the school play|a grant application
wish:
  - ""
  - ""
  - ""
  - ""
  - " Keep it under <5-30>0 words."
  - " Use <count> paragraphs, and end with a question."
  - " Make it suitable for <audience>."
  - " Include concrete details and a strong opening line."
  - " Mention <detail>, and avoid clichés."
  - " Use headings and bullet points where they help."
  - " It should be easy to read aloud, and leave the reader with something to do."
explain_wish:
  - ""
  - ""
  - ""
  - ""
  - " Give <count> examples."
  - " Explain it to <audience>."
  - " Go step by step."
  - " Support your answer with evidence."
  - " Also mention the main limitations."
  - " List the key points, and explain each one briefly."
  - " Why does it matter today?"
  - " Then suggest where a beginner should start."
edit: >-
  Rewrite this in a more formal tone:|Make the following text shorter and clearer:|Proofread this, and explain your changes:|
  Summarize this in one sentence:|Rewrite this for <audience>:|Turn this into a list of bullet points:|Expand this into a full paragraph:

roleplay:
  - <become> <profession>. <request>
  - <become> <profession> with <10-40> years of experience. <manner> <request>
  - <become> <character> in <setting>. <manner> <chat>
  - <become> <figure>. <manner> <chat>
  - <become> <profession>, and I will be your client. <manner> To begin, here is my problem. "<trouble>"
  - <become> <profession> who is teaching <audience>. <manner> <science_question>
  - <become> <object> that can talk. <chat>
become: You are|Imagine that you are|Act as|Play the part of|For this conversation, be|Speak as|Take on the role of|Pretend you are
manner: >-
  Stay in character.|Answer in the first person.|Be patient and practical, and avoid jargon.|Be witty, and a little proud.|
  Ask me questions when you need to know more.|Use the words and the habits of that role.|Keep your replies brief and kind.|
  Base your advice on experience, and say what you would do first.
request: >-
  What does a hard day at work look like?|What would you tell someone who is just starting?|<trouble>|
  How would you explain <subject> to me?|What is the most common mistake that you see?|Tell me how you would plan <project>.
chat: >-
  What do you think of <subject>?|Tell me about the best day of your life.|What are you most afraid of, and why?|
  How do you spend your evenings?|Introduce yourself to a stranger.|What would you change about the world?|
  How would you persuade me to try <activity>?|What have you learned from your mistakes?
figure: >-
  Marie Curie|Socrates|Cleopatra|Charles Darwin|Jane Austen|Leonardo da Vinci|Abraham Lincoln|Ada Lovelace|Confucius|Mozart|
  Galileo|Frida Kahlo|Nelson Mandela|Captain Nemo|Robin Hood|Odysseus|Mark Twain|Florence Nightingale|Marco Polo|Don Quixote
profession: >-
  a nurse|a career counselor|a software architect|a history teacher|a financial planner|a pastry baker|a lawyer|a mechanic|
  a museum guide|a personal trainer|a data analyst|a veterinarian|a film director|a civil engineer|a librarian|a pilot|
  a marketing manager|a farmer|a pharmacist|a music teacher|a travel agent|an astronomer|an editor|an electrician|
  a social worker|a physics professor|a park ranger|an accountant|a game designer|a psychologist|an interior designer
character: >-
  a retired sailor|a young inventor|a lonely robot|a village doctor|a stubborn queen|an apprentice wizard|a night-shift guard|
  a street musician|a curious child|an old detective|a runaway prince|a lighthouse keeper|a talking fox|a tired astronaut|
  a traveling merchant|a shy librarian|a disgraced knight|a ghost|a mapmaker|a smuggler|a beekeeper|a dragon|a spy
predicament: >-
  finds <object> that should not exist|must cross the mountains before winter|has forgotten an important promise|
  receives a letter from a stranger|is blamed for a theft|can hear what animals think|returns home after twenty years|
  has one night to repair <object>|makes friends with an enemy|learns that the town is hiding something|loses a bet|
  has to choose between duty and love|wakes to find everyone gone|tries <activity> for the first time
setting: >-
  a snowed-in railway station|a colony on Mars|a fishing village|an ancient forest|a flooded city|a desert caravan|
  a royal court|an abandoned factory|a boarding school|a submarine|a mountain monastery|a night train|a small-town diner|
  Victorian London|a floating island|a research base in Antarctica|a crowded hospital|a vineyard at harvest
object: >-
  a brass key|an old radio|a locked diary|a grandfather clock|a cracked mirror|a violin|a map|a telescope|a bicycle|a teapot
detail: >-
  the food|the people|the weather|local history|the sounds|the costs|the light|safety|the architecture|nature|traditions|
  getting around|the colors|daily routines|the mood

science_question:
  - Explain <science>.
  - What should I know about <science>? Start from the basic principles.
  - Describe <science>, and name <count> practical applications.
  - How does our understanding of <science> affect <field>?
  - What are the main ideas behind <science>, and how were they discovered?
  - What is the difference between <contrast>?
  - Compare <contrast>. When does each one matter?
  - How would you design an experiment to study <science>?
  - What are some common misconceptions about <science>?
  - You have been asked to build <structure> in <place>. Which factors would you weigh, and what are the main steps?
  - What are the advantages and the risks of using <technology> in <field>?
  - What problems must be solved before <technology> can be used widely? How might engineers approach them?
science: >-
  plate tectonics|natural selection|the water cycle|black holes|electromagnetic induction|cellular respiration|entropy|
  the immune system|antibiotic resistance|radioactive decay|the greenhouse effect|chemical bonding|the periodic table|
  ocean currents|the life cycle of stars|special relativity|wave interference|Newton's laws of motion|DNA replication|
  enzymes|the nervous system|gene editing|semiconductors|superconductivity|acids and bases|catalysis|the nitrogen cycle|
  food webs|soil erosion|volcanoes|hurricanes|the tides|nuclear fusion|lasers|fluid pressure|friction|conservation of energy|
  neural networks|gradient descent|public-key cryptography|database indexing|operating systems|computer networks|
  Bayesian inference|hypothesis testing|linear regression|calculus|prime numbers|graph theory|memory and sleep|hormones|
  blood circulation|viruses|stem cells|the Big Bang|dark matter|atomic structure|heat transfer|aerodynamics|batteries|
  polymers|coral reefs|animal migration|the Doppler effect|reinforcement learning|data compression|oxidation and reduction
contrast: >-
  mitosis and meiosis|weather and climate|mass and weight|alternating and direct current|bacteria and viruses|
  fission and fusion|correlation and causation|TCP and UDP|a compiler and an interpreter|ionic and covalent bonds|
  stocks and bonds|a republic and a monarchy|civil and criminal law|deduction and induction|heat and temperature|
  mean and median|arteries and veins|capitalism and socialism|a process and a thread|realism and romanticism
structure: a water treatment plant|a wind farm|a tunnel|a hospital|a flood barrier|a data center|a railway line|a greenhouse
technology: >-
  artificial intelligence|solar power|electric vehicles|drones|3D printing|blockchain|virtual reality|robotics|
  gene therapy|cloud computing|nuclear power|facial recognition|hydrogen fuel|self-driving cars|wearable sensors
field: >-
  medicine|agriculture|education|transport|finance|manufacturing|everyday life|environmental policy|space exploration|
  construction|journalism|public health|the arts|law enforcement|retail|sport

society_question:
  - Discuss <society> and its effects on <field>.
  - What were the causes and the consequences of <history>?
  - How did <history> change the lives of ordinary people?
  - Give an overview of <society>, including <angle> and <angle>.
  - What are the strongest arguments on each side of the debate about <society>?
  - How do different countries deal with <society>? Compare two of them.
  - Which lessons from <history> still apply to <society>?
  - Plan <count> classes on <history> for <audience>, with activities and homework.
  - Name <count> important works or thinkers connected with <culture>, and say why each matters.
  - What characterizes <culture>, and how did it influence later generations?
  - How are <society> and <society> related? What can governments, businesses and individuals do?
  - Analyze the ethical questions that <technology> raises.
society: >-
  inflation|free trade|income inequality|immigration|freedom of speech|urbanization|globalization|unemployment|taxation|
  an aging population|social media|data privacy|climate policy|the minimum wage|public education|voting systems|
  intellectual property|remote work|housing costs|central banking|human rights|criminal justice|consumer behavior|
  cultural identity|mental health|access to health care|tourism|advertising|international aid|gender equality|leadership
history: >-
  the French Revolution|the Industrial Revolution|the fall of the Roman Empire|the Cold War|the Renaissance|the Black Death|
  the Great Depression|the First World War|the Silk Road|the Meiji Restoration|the American Civil War|the Reformation|
  the invention of printing|the Mongol conquests|Indian independence|the civil rights movement|the space race|
  the Enlightenment|the age of exploration|the rise of the Ottoman Empire|the end of apartheid|the Second World War
culture: >-
  Stoicism|existentialism|Impressionism|jazz|Greek tragedy|Buddhist philosophy|modernist literature|Gothic architecture|
  utilitarianism|film noir|Baroque music|Romantic poetry|surrealism|Norse mythology|science fiction|liberalism|Taoism
angle: >-
  its history|the main challenges|recent trends|the costs and benefits|real examples|possible solutions|who is affected|
  its future|common objections|the role of technology
subject: <science>|<society>|<society>|<history>|<culture>|<technology>|<activity>|<activity>|life in <place>
activity: >-
  hiking|learning a language|cooking at home|volunteering|gardening|running a marathon|starting a small business|cycling|
  photography|public speaking|saving money|meditation|playing chess|camping|learning the piano|recycling|painting|
  a family holiday|studying abroad|bird watching|changing careers|adopting a dog|scuba diving|reading every day
place: >-
  Portugal|Kyoto|Kenya|Iceland|Peru|New Zealand|Istanbul|Morocco|Vietnam|Scotland|Mexico City|the Alps|Alaska|Egypt|Rome|
  Singapore|Canada|Brazil|India|Paris|a coastal town|a dry, remote region|a large city
audience: >-
  children|high school students|busy parents|complete beginners|investors|retired people|university students|
  policy makers|new employees|a general audience|small business owners|teenagers|experts

advice:
  - <trouble>
  - <trouble> Please give me <count> practical steps.
  - What are the best ways to get better at <activity>?
  - Make a <2-7>-day plan for <activity> in <place>.
  - I am <profession> and I am curious about <subject>. Where do I begin?
  - What should I consider before buying <product>?
trouble: >-
  I cannot concentrate when I work from home. What can I do?|My friend has stopped answering my messages. Should I worry?|
  I have a job interview next week and I am nervous. How do I prepare?|I keep spending more than I earn. How do I stop?|
  My team keeps missing its deadlines on <project>. What would you change?|I sleep badly and wake up tired. What might help?|
  My child refuses to do homework. How should I respond?|I want to take up <activity>, but I have little time. Any advice?|
  A colleague takes credit for my work. How do I raise it?|I am moving to <place> and know nobody. How do I settle in?

reasoning:
  - <name:1> is taller than <name:2>, and <name:3> is shorter than <name:2>. Who is the <extreme>? <justify>
  - All <group:1> are <quality:1>. Some <group:2> are <group:1>. Does it follow that some <group:2> are <quality:1>? <justify>
  - No <group:1> are <quality:1>, and <name:1> is <quality:1>. What can you conclude about <name:1>? <justify>
  - If today is <day>, which day will it be in <3-90> days? <justify>
  - <name:1> faces north, turns <side>, walks <2-40> meters, and turns <side> again. Which way is <name:1> facing now? <justify>
  - "<name:1> sees that <clue>. What is the most likely explanation?\na) <guess>\nb) <guess>\nc) <guess>\n<justify>"
  - Each morning, <name> notices that <clue>. What could be going on? Give several possibilities.
  - 'What comes next: <1-9>, <10-19>, <20-39>, <40-79>? <justify>'
  - <name:1> puts <object:1> in a box and leaves. <name:2> then moves it to the shelf. Where will <name:1> look for it, and why?
  - 'Someone argues: "<society:1> grew at the same time as <society:2>, so one caused the other." Is that sound? <justify>'
  - "Consider these statements.\n1. <sentence>\n2. <sentence>\n3. <sentence>\nDo any of them contradict each other? <justify>"
  - <name:1>, <name:2> and <name:3> each own one pet, a cat, a dog or a fish. <name:1> has no dog, and <name:2> has the fish. Who has which? <justify>
extreme: tallest|shortest
side: left|right
group: painters|doctors|runners|students|sailors|musicians|neighbors|farmers
quality: patient|left-handed|punctual|tall|cheerful|careful|bilingual
clue: >-
  the street is wet although it has not rained|the shop's lights are on at midnight|a neighbor carries an empty suitcase|
  the dog barks at the garden shed|the same car waits outside the school|the office plants have been moved
guess: It is a coincidence.|Someone is working late.|Something is broken.|Someone is planning a surprise.|It is a daily routine.
justify: Explain your reasoning.|Think step by step.|Justify your answer.|Why?|Show how you know.|

mathematics:
  - Solve for x. <2-12>x + <1-60> = <20-200>. <justify>
  - Find the roots of x^2 - <2-15>x + <1-40> = 0.
  - Let g(t) = <2-9>t^2 + <2-20>t - <1-30>. What is g(<1-9>), and what is the derivative of g?
  - Solve the system <2-6>a + b = <5-40> and a - <2-5>b = <1-20>.
  - What is the distance between the points (<0-9>, <0-9>) and (<3-15>, <3-15>)? What is the slope of the line through them?
  - A <solid> has a radius of <2-20> cm. Find its surface area and its volume.
  - A rectangle is <3-40> m long and its perimeter is <90-200> m. What is its area?
  - A bag holds <2-12> red, <2-12> blue and <2-12> green marbles. Two are drawn. What is the probability that both are red?
  - A coin is tossed <3-8> times. What is the probability of exactly <1-3> heads?
  - Of <4-20>0 students, <10-30> play tennis, <10-30> swim and <2-9> do both. How many do neither?
  - In how many ways can <2-5> people be chosen from a group of <6-15>?
  - <name> deposits $<1-50>00 at <2-9>% a year, compounded annually. How much is there after <2-10> years?
  - Find the greatest common divisor and the least common multiple of <12-200> and <12-200>.
  - Which whole numbers n satisfy <2-7>n - <1-20> < <10-60> and n > <1-5>?
  - Find the mean, the median and the range of <1-50>, <1-50>, <1-50>, <1-50> and <1-50>.
  - An arithmetic sequence starts at <1-20> and rises by <2-9>. What is the sum of its first <5-40> terms?
  - The price of <product> rises by <5-40>% and then falls by <5-40>%. It was $<2-90>0 at first. What is it now?
  - Prove that <claim>.
solid: sphere|hemisphere|cylinder of height <3-30> cm|cone of height <3-30> cm
claim: >-
  the sum of two even numbers is even|n^2 + n is divisible by 2 for every integer n|the angles of a quadrilateral add up to 360 degrees|
  there is no largest multiple of <3-19>|the product of two consecutive integers is never odd

extraction:
  - "<extract> <shape>\n\n<sentence> <sentence> <sentence> <sentence>"
  - "<sentence> <sentence> <sentence>\n\n<extract> <shape>"
  - "Read the passage and answer the question.\n<sentence> <sentence> <sentence> <sentence> <sentence>\n<about_passage>"
  - "Say whether each customer is satisfied or not, and what they mention. <shape>\n1. <review>\n2. <review>\n3. <review>"
  - "Here is some customer feedback.\n\n- <review>\n- <review>\n- <review>\n- <review>\n\nWhat should the shop improve first? <shape>"
  - "Name,City,Units,Price\n<row>\n<row>\n<row>\n<row>\n<row>\n\n<about_table> <shape>"
  - "<about_table> <shape>\n\nName,City,Units,Price\n<row>\n<row>\n<row>\n<row>"
  - "Sort these topics into groups, and name each group. <shape>\n1. <subject>\n2. <subject>\n3. <subject>\n4. <subject>\n5. <subject>"
extract: >-
  List every person, place and organization in the text.|Pull out all dates and amounts, and say what each refers to.|
  Extract who did what, where and when.|Find the main facts in this report.|Which companies are mentioned, and what happened to each?
shape: >-
  Answer in JSON.|Use a table.|Give one item on each line.|Return a JSON list of objects.|Write the result as CSV.|Use YAML.|||
about_passage: Which event came first?|What is the largest figure, and what is it about?|What would be a good headline?|Who is mentioned?
about_table: Who sold the most units?|Work out the revenue of each row.|Sort the rows by price.|Describe what this data shows.
row: <name>,<place>,<1-99>,<2-90>.<10-99>
sentence:
  - On <month> <1-28>, <1990-2024>, <name> <surname> joined <company> as <profession>.
  - <company> reported sales of $<2-900> million in <2010-2024>, up <2-40>% on the year before.
  - <name> <surname>, <profession> from <place>, gave a talk on <subject> to <2-90>0 people.
  - A study by <company> found that <10-90>% of <audience> are interested in <subject>.
  - <company> will open an office in <place> next <month> and hire <2-50>0 workers.
  - The board met on <day> and approved $<10-900>,000 for <project>.
  - According to Dr. <surname>, <technology> could cut costs in <field> by <5-60>% within <2-15> years.
  - <name> spent <2-12> weeks in <place>, mostly on <activity>, and wrote about <detail>.
  - Work on <structure> began in <1950-2020> and took <2-14> years, partly because of <society>.
  - Critics say that <society> has been ignored since <history>, though <name> <surname> disagrees.
review: <opening> <product>. <verdict>, and <aside>.
opening: Last month I bought|We ordered|My sister gave me|After some research I chose|I have been using
verdict: >-
  It works better than I had hoped|It broke within a week|It is fine for the price|The quality is excellent|
  It is not what the pictures show|Setting it up took hours|I use it every day
aside: delivery was quick|the support team never replied|the manual is confusing|I would buy it again|the box was damaged
product: >-
  a coffee grinder|a pair of running shoes|a standing desk|an electric bike|a laptop|a tent|a washing machine|a smart watch|
  a water filter|a camera|a winter coat|a board game|a language app|a mattress
company: Northwind Foods|Halcyon Labs|Brightwater Bank|Orion Freight|Maple & Stone|Verdant Energy|Kestrel Air|Tidewell Health
name: >-
  Amara|Ben|Carla|Dev|Elena|Farid|Grace|Hugo|Ines|Jamal|Kira|Liam|Mei|Noah|Olga|Pablo|Rosa|Sam|Tariq|Uma|Victor|Wendy|Yuki|Zoe
surname: Okafor|Lindgren|Patel|Moreau|Tanaka|Silva|Novak|Hughes|Rahman|Costa|Weber|Kim|Alvarez|Brown
month: January|February|March|April|May|June|July|August|September|October|November|December
day: Monday|Tuesday|Wednesday|Thursday|Friday|Saturday|Sunday
count: two|three|three|four|five|five|six|ten

coding:
  - <code_verb> a <language> function that <algorithm>.<code_wish>
  - <code_verb> a function that <algorithm>.<code_wish>
  - <code_verb> a <language> program that <program>.<code_wish>
  - <code_verb> a <language> class for <data_structure>, with methods to add, remove and look up items.<code_wish>
  - How does <data_structure> work? Show an implementation in <language>.
  - <code_verb> a web page with HTML, CSS and JavaScript that shows <widget>.
code_verb: Write|Write|Implement|Create|Develop|Show me
language: Python|Python|Python|Python|Python|JavaScript|Java|C++|C++|Go|Rust|C
algorithm: >-
  finds the shortest path in a weighted graph|checks whether a graph has a cycle|reverses a linked list|
  computes the height of a binary tree|sorts an array with quicksort|sorts an array with heapsort|does a binary search|
  solves the knapsack problem|computes the edit distance of two strings|rotates a matrix by 90 degrees|
  merges overlapping intervals|lists all permutations of a list|counts the islands in a grid|multiplies two matrices|
  finds the fewest coins that make an amount|visits a tree level by level|orders tasks by their dependencies|
  encodes a string by run length|validates a Sudoku board|computes a moving average|groups anagrams|places n queens on a board
program: >-
  renames the files in a folder by date|downloads a page and lists its links|reads a CSV file and prints column totals|
  keeps a to-do list in a file|simulates rolling dice|converts between units|parses a log file and counts the errors|
  runs a small HTTP server|plays a number guessing game|schedules jobs on several threads|manages a library's loans
data_structure: a stack|a queue|a hash table|a binary search tree|a trie|a min-heap|a least-recently-used cache|a ring buffer
widget: a countdown timer|a contact form|an image gallery|a sortable table|a calculator|a menu that folds away
code_wish:
  - ""
  - ""
  - ""
  - " Explain the time and space complexity."
  - " Add comments and a few tests."
  - " Handle empty input."
  - " Use recursion if it helps."

follow_up: >-
  Can you make that shorter?|Explain the second point in more detail.|Now say it for <audience>.|Give me another example.|
  Are you sure? Check your answer.|What are the weaknesses of that?|Turn it into a table.|How does that relate to <subject>?|
  Rewrite it in a different style.|Thanks. What should I do next?|Summarize it in <count> bullet points.

code_request: >-
  Complete this function.|Complete the following Python code:|Implement the function below.|Fill in the body, and explain it.|
  Write a solution to the following problem, and make sure that it passes the examples:|Finish the code so that it matches the docstring.
code_note: >-
  The input may be empty.|Do not change the input.|Keep the original order.|You may assume that the input is valid.|
  The same value can occur more than once.|Try to use a single pass.|The input holds at most <1-9>00 items.|
  Use only the standard library.|Note that the result depends only on the arguments.
code_story: >-
  <name> works as <profession> and keeps a long record of figures.|A team at <company> is cleaning up its data.|
  You are helping <character> with some bookkeeping.|This helper is part of <project>.|In this exercise you will practice loops.
