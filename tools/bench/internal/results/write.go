package results

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// Write puts in dir SUITE.json, SUITE.md, the overview SUITE.svg and a chart of each table.
func (r *Results) Write(dir string) error {
	files, err := r.essentials()
	if err != nil {
		return err
	}
	files[r.Suite+".md"] = r.Markdown()
	for _, table := range r.Tables {
		files[r.Suite+"-"+table.Name+".svg"] = chart(table.panel(table.Rows))
	}
	return writeFiles(dir, files)
}

// Publish replaces the suite's part of a Markdown page, which stands between
// <!-- begin SUITE --> and <!-- end SUITE -->. The JSON and the overview go into
// the directory that is named after the page.
func (r *Results) Publish(page string) error {
	text, err := os.ReadFile(page)
	if err != nil {
		return err
	}
	begin, end := "<!-- begin "+r.Suite+" -->", "<!-- end "+r.Suite+" -->"
	before, rest, _ := strings.Cut(string(text), begin)
	_, after, found := strings.Cut(rest, end)
	if !found {
		return fmt.Errorf("%s needs a line %s and then a line %s", page, begin, end)
	}
	files, err := r.essentials()
	if err != nil {
		return err
	}
	dir := strings.TrimSuffix(page, filepath.Ext(page))
	link := filepath.Base(dir) + "/" + r.Suite
	part := fmt.Sprintf("%s\nEvery sample is in [%s.json](%s.json).\n", r.Markdown(), r.Suite, link)
	if _, charted := files[r.Suite+".svg"]; charted {
		part = fmt.Sprintf("![Chart of the main figures below](%s.svg)\n\n%s", link, part)
	}
	if err := writeFiles(dir, files); err != nil {
		return err
	}
	return os.WriteFile(page, []byte(before+begin+"\n"+part+end+after), 0o644)
}

func (r *Results) essentials() (map[string]string, error) {
	data, err := json.MarshalIndent(r, "", " ")
	if err != nil {
		return nil, fmt.Errorf("encode the results: %w", err)
	}
	files := map[string]string{r.Suite + ".json": string(data) + "\n"}
	if panels := r.overview(); len(panels) > 0 {
		files[r.Suite+".svg"] = chart(panels...)
	}
	return files, nil
}

func writeFiles(dir string, files map[string]string) error {
	err := os.MkdirAll(dir, 0o755)
	if err != nil {
		return err
	}
	for name, content := range files {
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644))
	}
	return err
}
