package report

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"
)

func TestFilters(t *testing.T) {
	client, frontend := netip.MustParseAddrPort("10.244.1.9:40000"), netip.MustParseAddrPort("10.96.0.80:80")
	for terms, want := range map[string]string{
		"service=shop/web": "true", "service=shop/": "true", "service=sho/": "false", "service=web": "false",
		"address=10.244.0.0/16 port=40000": "true", "address=10.244.0.0/16 port=80": "false",
		"address=::ffff:10.96.0.80":    "true",
		"protocol=Tcp failed sample=5": "true", "protocol=udp": "false", "carrier=direct": "false",
		"pod=cart": "true", "pod=shop/": "true", "pod=shop/cart": "false",
		"port=http": `port="http"`, "protocol=icmp": "tcp, udp, sctp", "service": "needs a value",
		"colour=red": `"colour" is not`,
	} {
		f, err := ParseFilter(strings.Fields(terms))
		got := fmt.Sprint(f.Admits("shop/web:http", "TCP", client, frontend) && f.AdmitsCarrier("relay") &&
			f.AdmitsNames(&Parties{ClientPod: "default/cart", EndpointPod: "shop/web-0"}))
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, want) {
			t.Errorf("%s: got %s, want %s", terms, got, want)
		}
	}
}

// No term makes the parser panic, and no text from a user reaches the terminal as a control character.
func FuzzFilterAndTable(f *testing.F) {
	for _, seed := range []string{"service=a/b", "address=fe80::1%eth0", "sample=-1", "pod=\x1b[2J\t\n\u202e",
		"failed=\x9b"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		_, _ = ParseFilter([]string{text})
		var out strings.Builder
		err := Write(&out, &Diagnosis{Checks: []Check{{Detail: text}}}, false)
		line := strings.TrimSuffix(out.String(), "\n")
		if err != nil || !utf8.ValidString(line) ||
			strings.ContainsFunc(line, func(r rune) bool { return !unicode.IsGraphic(r) }) {
			t.Errorf("%q is printed as %q, %v", text, line, err)
		}
	})
}
