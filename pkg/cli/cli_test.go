package cli

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/sluice-proxy/sluice/internal/golden"
	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/pkg/internal/app/command"
)

// A daemon that started by mistake must not find the machine's own network.
func TestMain(m *testing.M) { netlab.Main(m) }

func execute(args ...string) (string, error) {
	var output strings.Builder
	command := commandFor("sluice")
	command.SilenceErrors, command.SilenceUsage = true, true
	command.SetArgs(args)
	command.SetOut(&output)
	command.SetErr(&output)
	err := command.Execute()
	return output.String(), err
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestTheFlagReferenceIsTheHelpText(t *testing.T) {
	const page = "../../docs/configuration.md"
	help, err := execute("run", "--help")
	_, flags, found := strings.Cut(help, "[flags]\n\n")
	if err != nil || !found {
		t.Fatalf("the help text is %q, %v", help, err)
	}
	golden.Compare(t, page, regexp.MustCompile(`(?s)<!-- begin flags -->.*<!-- end flags -->`).ReplaceAllLiteralString(
		read(t, page), "<!-- begin flags -->\n```\n"+flags+"```\n<!-- end flags -->"))
}

func TestTheManualNamesOnlyTestsAndPagesThatExist(t *testing.T) {
	var sources string
	tests, _ := filepath.Glob("../../test/*/*_test.go")
	for _, path := range tests {
		sources += read(t, path)
	}
	pages, _ := filepath.Glob("../../docs/*.md")
	for _, page := range append(pages, "../../README.md") {
		text := read(t, page)
		for _, name := range regexp.MustCompile(`\bTest[A-Z]\w+`).FindAllString(text, -1) {
			if !strings.Contains(sources, "func "+name+"(") {
				t.Errorf("%s names %s", page, name)
			}
		}
		for _, link := range regexp.MustCompile(`\]\(([^)#]+)`).FindAllStringSubmatch(text, -1) {
			if _, err := os.Stat(filepath.Join(filepath.Dir(page), link[1])); err != nil {
				t.Errorf("%s: %v", page, err)
			}
		}
	}
}

func TestAWrongValueIsRefusedByName(t *testing.T) {
	for args, want := range map[string]string{
		"run --default-lane=fast":              "auto, relay, direct",
		"run --dns-search=yes":                 "--dns-search",
		"run --dial-timeouts=0s":               "--dial-timeouts",
		"run --max-flows=1":                    "--max-flows",
		"run --cluster-cidr=10.0.0.0/33":       "--cluster-cidr",
		"run --nodeport-addresses=everywhere":  "--nodeport-addresses",
		"run --proxy-mode=userspace":           "--proxy-mode",
		"run --metrics-bind-address=host:port": "--metrics-bind-address",
		"run --config=/absent":                 "/absent",
		"hollow --nodes=0":                     "--nodes",
		"flows --carrier=pigeon":               "relay, handoff, direct",
		"version -o yaml":                      "text, json",
	} {
		if _, err := execute(strings.Fields(args)...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("sluice %s: %v, want an error with %q", args, err, want)
		}
	}
}

func TestErrorsCannotDriveTheTerminal(t *testing.T) {
	if got, want := command.EscapeControls("a\x1b[2Jb\r\nc"), "a\\x1b[2Jb\\r\nc"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
