package manifests

import (
	"fmt"
	"runtime"
	"strings"
	"testing"
)

const oneService = "{apiVersion: v1, kind: Service, metadata: {name: web-%d}, spec: {clusterIP: 10.96.%d.%d, ports: " +
	"[{port: 80}]}}"

func serviceText(i int) string { return fmt.Sprintf(oneService, i, i/250, i%250+1) }

// allocated returns how many bytes parsing takes, which unlike its time does not depend on the machine.
func allocated(m *manifest, text string) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	m.parse([]byte(text), "node")
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

func TestRemarksOnAListCostNoMoreThanItsItems(t *testing.T) {
	cost := func(pairs int) uint64 {
		text := "apiVersion: v1\nkind: List\nitems:\n"
		for i := range pairs {
			text += fmt.Sprintf("- %s\n- {apiVersion: v1, kind: Endpoints, metadata: {name: web-%d}}\n", serviceText(i), i)
		}
		m := &manifest{path: "all.yaml"}
		bytes := allocated(m, text)
		if want := fmt.Sprintf("all.yaml:%d: Endpoints are not read", 3+2*pairs); len(m.items) != pairs ||
			!strings.HasPrefix(m.errors[pairs-1], want) {
			t.Fatalf("%d objects, and the last remark is %q, want %d and %q", len(m.items), m.errors[pairs-1], pairs, want)
		}
		return bytes
	}
	if small, large := cost(100), cost(400); large > 6*small {
		t.Errorf("100 pairs took %d bytes, and 400 took %d", small, large)
	}
}

func TestFilesPastALimit(t *testing.T) {
	aliases := func(count int) string {
		return "big: &b " + strings.Repeat("x", 100_000) + "\nlist: [" + strings.Repeat("*b, ", count) +
			"]\napiVersion: v1\nkind: ConfigMap\n"
	}
	laughs := "a0: &a0 [x, x]\n"
	for i := range 80 {
		laughs += fmt.Sprintf("a%d: &a%[1]d [*a%d, *a%[2]d]\n", i+1, i)
	}
	const list = `{"apiVersion": "v1", "kind": "List", "items": [`
	for name, c := range map[string]struct {
		text, want string
		// served is true if the fault is in one document, and must not stop the others.
		served bool
	}{
		"long aliases":              {aliases(30_000), "limit of 32 MiB", true},
		"aliases of aliases":        {laughs, "limit of 32 MiB", true},
		"aliases in many documents": {strings.Repeat(aliases(120)+"---\n", 100), "limit of 32 MiB", true},
		"nested lists":              {strings.Repeat(list, 4900) + strings.Repeat("]}", 4900), "limit of 4", true},
		"empty documents":           {strings.Repeat("---\n", 5<<20), "limit of 500000 documents", false},
	} {
		m := &manifest{path: "big.yaml"}
		bytes := allocated(m, c.text+"\n---\n"+serviceText(1))
		if len(m.errors) == 0 || !strings.Contains(m.errors[0], c.want) || (len(m.items) == 1) != c.served ||
			bytes > 400<<20 {
			t.Errorf("%s took %d MiB, and gave %d objects and the faults %.300q, want %q", name, bytes>>20,
				len(m.items), m.errors, c.want)
		}
	}
}

func TestOrdinaryAliasesWork(t *testing.T) {
	text := "apiVersion: v1\nkind: List\nitems:\n- {apiVersion: v1, kind: Service, metadata: {name: a}, spec: " +
		"{clusterIP: 10.96.0.1, ports: &p [{port: 80}]}}\n" +
		"- {apiVersion: v1, kind: Service, metadata: {name: b}, spec: {clusterIP: 10.96.0.2, ports: *p}}\n"
	m := &manifest{path: "two.yaml"}
	m.parse([]byte(text), "node")
	if len(m.errors) > 0 || len(m.items) != 2 {
		t.Errorf("%d objects, and the faults %q", len(m.items), m.errors)
	}
}
