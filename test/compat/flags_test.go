package compat

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/sluice-proxy/sluice/test/lab"
)

// tunedDefaults gives the release's defaults their present values, where a change can break no caller.
var tunedDefaults = strings.NewReplacer("[250ms,500ms,1s,5s]", "[250ms,250ms,250ms,5s]")

func TestFlags(t *testing.T) {
	t.Parallel()
	expectOfRelease(t, "flags.txt", flagsOf(t, released).sorted())
	offered := flagsOf(t, today)
	// The help gives no type or default for a flag that has lost its effect. It must still take its old default.
	for _, fact := range readFacts(t, "flags.txt") {
		if match := retiredFlag.FindStringSubmatch(fact); match != nil {
			lab.Must(t, lab.Command(t, today.binary(t), match[1], match[2]+"="+match[3], "--help").Run())
			offered = append(offered, fact)
		}
		// A flag of kube-proxy's that has gained an effect now shows its type. The help of hollow had that all along.
		flag, ofRun := strings.CutPrefix(fact, "sluice run ")
		if ofRun && !strings.Contains(flag, " ") && slices.ContainsFunc(offered, func(now string) bool {
			return strings.HasPrefix(now, fact+" ") &&
				slices.Contains(readFacts(t, "flags.txt"), strings.Replace(now, " run ", " hollow ", 1))
		}) {
			offered = append(offered, fact)
		}
		if tuned := tunedDefaults.Replace(fact); tuned != fact && slices.Contains(offered, tuned) {
			offered = append(offered, fact)
		}
	}
	expectOfToday(t, "flags.txt", offered.sorted())
}

var (
	// A flag's entry is its shorthand, its name, its type and its usage, which may be wrapped onto further lines.
	flagEntry   = regexp.MustCompile(`(?m)^  (?:(-\w), |    )(--[\w-]+)(?: (\S+))?(.*(?:\n {8,}\S.*)*)`)
	flagDefault = regexp.MustCompile(`\(default .*\)$`)
	retiredFlag = regexp.MustCompile(`^sluice (\w+) (--fwmark|--route-table|--relay-port|--iptables-masquerade-bit) \w+ \(default (\w+)\)$`)
	commandList = regexp.MustCompile(`(?s)Available Commands:\n(.*?)\n\n`)
)

// flagsOf reads the help of a command and of those below it. A flag's type is the word that the help shows after
// its name. The help of run lists kube-proxy's unused flags by name alone, but that of hollow has their types.
func flagsOf(t *testing.T, b build, command ...string) facts {
	t.Helper()
	output, err := lab.Command(t, b.binary(t), slices.Concat(command, []string{"--help"})...).Output()
	lab.Must(t, err)
	help, name := string(output), strings.Join(slices.Concat([]string{"sluice"}, command), " ")

	var seen facts
	for _, entry := range flagEntry.FindAllStringSubmatch(help, -1) {
		shorthand, flag, kind, usage := entry[1], entry[2], entry[3], strings.Join(strings.Fields(entry[4]), " ")
		seen.add("%s %s %s", name, flag, strings.TrimSpace(kind+" "+flagDefault.FindString(usage)))
		if shorthand != "" {
			seen.add("%s %s is %s", name, shorthand, flag)
		}
	}
	if list := commandList.FindStringSubmatch(help); list != nil {
		for line := range strings.Lines(list[1]) {
			seen = append(seen, flagsOf(t, b, append(slices.Clone(command), strings.Fields(line)[0])...)...)
		}
	}
	return seen
}
